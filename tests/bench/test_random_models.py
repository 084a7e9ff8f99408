import pytest
import torch
from benching import settings

from hotplate.bench import random_models


@pytest.mark.parametrize(
    ("name", "count"), [("flux", 11_901_408_320), ("sdxl", 2_567_463_684), ("sd15", 859_520_964)]
)
def test_random_models_have_the_real_size_and_accept_their_inputs(name, count):
    chosen = {"model": name, "dtype": torch.bfloat16, "height": 64, "width": 128, "batch": 3}
    assert random_models.skeleton(settings(**chosen)).num_parameters() == count
    shallow = settings(**chosen, depth=1)
    with torch.device("meta"), torch.no_grad():
        inputs = random_models.inputs(shallow)
        (output,) = random_models.skeleton(shallow)(**inputs)
    assert output.shape == ((3, 32, 64) if name == "flux" else (3, 4, 8, 16))


def test_the_random_sdxl_has_the_real_ones_parameters():
    models = random_models.sdxl_skeletons(settings(model="sdxl"))
    millions = {name: round(model.num_parameters() / 1e6) for name, model in models.items()}
    assert millions == {"unet": 2567, "text_encoder": 123, "text_encoder_2": 695, "vae": 84}
