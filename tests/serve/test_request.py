import pytest
from openai.types import image_edit_params, image_generate_params

from hotplate.serve.errors import ApiError
from hotplate.serve.request import checked_request

OPENAIS_FIELDS = {
    *image_generate_params.ImageGenerateParamsStreaming.__annotations__,
    *image_edit_params.ImageEditParamsStreaming.__annotations__,
}


def test_no_field_of_openais_client_is_taken_for_a_misspelling(config_of):
    config, messages = config_of(), []
    for name in OPENAIS_FIELDS:
        try:
            checked_request({"prompt": "a fox", name: "1"}, config)
        except ApiError as error:
            messages.append(error.message)
    assert messages and [message for message in messages if "is not known" in message] == []


@pytest.mark.parametrize("size", ["1024X768", "1024 x 768", " 1024\u00d7768\r\n", "1024*768"])
def test_sizes_as_people_type_them(config_of, size):
    assert checked_request({"prompt": "a fox", "size": size}, config_of()).size == (1024, 768)


def test_a_name_in_another_case_gets_the_right_one(config_of):
    with pytest.raises(ApiError, match="did you mean 'sdxl'"):
        checked_request({"prompt": "a fox", "model": "SDXL "}, config_of(models={"sdxl": "x"}))
