"""OLD NAMES"""

from hotplate.programs.shadow import ENTRY_POINTS as WAYS_IN
from hotplate.programs.shadow import fake_mode_lock as pretending
from hotplate.programs.shadow import named_children, named_modules, shadow_of, weight_tables
from hotplate.programs.shadow import refuse_in_fake_mode as refuse_pretence

__all__ = [
    "WAYS_IN",
    "named_children",
    "named_modules",
    "pretending",
    "refuse_pretence",
    "replicate",
    "weight_tables",
]


def replicate(module, *args, twins=None, **kwargs):  # type: ignore[no-untyped-def]
    return shadow_of(module, *args, **kwargs | ({} if twins is None else {"shadows": twins}))
