"""`make mutations` takes minutes. This only keeps its list in step with the code."""

import pytest
from together.mutations import MUTATIONS, ROOT, mutated


@pytest.mark.parametrize("name", MUTATIONS)
def test_a_mutation_still_applies_and_its_test_exists(name):
    mutation = MUTATIONS[name]
    compile(mutated(mutation), mutation.file, "exec")
    file, test = mutation.test.split("::")
    assert f"def {test}(" in (ROOT / "tests" / file).read_text()
