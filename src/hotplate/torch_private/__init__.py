"""Every private torch name that hotplate uses, so that an upgrade has one package to check."""

# ruff: noqa: F401

from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from hotplate.torch_private.compiler import (
    GPU_PROGRAMS_ARE_PORTABLE,
    PROGRAM_FILES,
    compile_program,
    import_compiler,
    load_native,
    loading_folder,
    onednn,
)
from hotplate.torch_private.matmuls import onednn_computes_in, pack_int8, packed_int8_matmul
from hotplate.torch_private.modules import (
    APPLY,
    CALL_SLOT,
    CHILDREN,
    CONV_FORWARD,
    FORWARD_HOOKS,
    GET_ATTRIBUTE,
    LOAD_STATE,
    MODULE_BOOKKEEPING,
    PARAMETERS,
    RUN_MODULE,
    SAVE_STATE,
    TENSOR_DATA,
    TRANSIENT_BUFFERS,
    WEIGHTS,
    call_with_hooks,
    call_with_own_hooks,
    dispatching,
    is_observed,
    parse_to,
    stack_frame,
    uncompiled,
    without_dispatch_modes,
    without_our_modes,
    without_transparent_mode,
)
from hotplate.torch_private.owners import is_borrowed
from hotplate.torch_private.scripts import (
    WRAPPER_FUNCTIONS,
    bare_operator,
    compile_library,
    empty_strided_cpu,
    python_wrapper,
    run_as_native,
)
from hotplate.torch_private.tensors import (
    CAST,
    FUSED_ATTENTION,
    FUSED_RMS_NORM,
    UNTRACKED_VIEW,
    WeakData,
    argument_names,
    base_of,
    can_set_data,
    cpu_rounding,
    float8_matmul,
    gather_unchecked,
    has_int8_instructions,
    int8_matmul,
    is_mutating,
    is_operator,
    library_numerics,
    numerics,
    own_cublas_workspace,
    storage_users,
    tensor_users,
    tensors_in,
    using_numerics,
    version,
    versions,
    without_torch_function,
    wrapper_tensor,
    written_by,
)
from hotplate.torch_private.tracing import (
    Sizes,
    as_python,
    bound_arguments,
    size_expression,
    trace_operations,
    whole,
    writes_in_place,
)
