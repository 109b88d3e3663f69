import pytest

import fewshift
from tests.helpers import have_same_weights


@pytest.mark.parametrize(("entropy_after", "expected_equal"), [(4, True), (3, False)])
def test_ent_equals_st_until_entropy_after(loop_task, entropy_after, expected_equal):
    options = loop_task | {"mode": "finetune", "steps": 4, "batch_size": 4, "sla": False}
    st_model = fewshift.fit(**options | {"method": "st"})
    ent_model = fewshift.fit(
        **options | {"method": "ent", "method_options": {"entropy_after": entropy_after}}
    )
    assert have_same_weights(st_model, ent_model) == expected_equal
