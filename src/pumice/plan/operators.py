"""Which operators a file may ask the host to run. None of them does anything but compute a result from its
arguments, and all check their indices."""

import re

PYTHON_OPERATORS = frozenset(
    [f"operator.{name}" for name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "pos", "abs"]]
    + [f"operator.{name}" for name in ["eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "xor", "not_"]]
    + [f"operator.{name}" for name in ["lshift", "rshift", "getitem"]]
    + [f"math.{name}" for name in ["ceil", "floor", "trunc", "sqrt", "exp", "log", "log2", "pow", "isfinite"]]
    + [f"math.{name}" for name in ["sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan"]]
    + [f"builtins.{name}" for name in ["round", "abs", "min", "max", "int", "float", "bool"]]
    + [f"torch.sym_{name}" for name in ["float", "int", "max", "min", "not", "ite", "sum", "sqrt"]]
)

_ATEN_FAMILIES = (
    "_?linalg|special|_?fft|_?upsample|_?adaptive|bitwise|logical|reflection|replication|_?unique|_?native_batch_norm"
)
_ATEN = """
    abs acos acosh add addbmm addcdiv addcmul addmm addmv addr alias all allclose amax amin aminmax angle any arange
    argmax argmin argsort argwhere as_strided as_strided_scatter asin asinh atan atan2 atanh avg_pool1d avg_pool2d
    avg_pool3d baddbmm batch_norm bernoulli bincount binomial bmm bucketize cat cauchy cdist ceil celu channel_shuffle
    cholesky cholesky_inverse cholesky_solve chunk clamp clamp_max clamp_min clone col2im complex conj conj_physical
    constant_pad_nd contiguous conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution copy
    copysign corrcoef cos cosh count_nonzero cov cross ctc_loss cummax cummin cumprod cumsum deg2rad det detach diag
    diag_embed diagonal diagonal_scatter diff digamma dist div dot einsum elu embedding embedding_bag empty empty_like
    empty_strided eq equal erf erfc erfinv exp exp2 expand expm1 exponential eye fill flatten flip floor floor_divide
    fmax fmin fmod frac fractional_max_pool2d fractional_max_pool3d frexp full full_like gather gcd ge gelu geometric
    geqrf glu grid_sampler grid_sampler_2d grid_sampler_3d group_norm gru gt hardshrink hardsigmoid hardswish hardtanh
    heaviside histc histogram histogramdd hypot i0 igamma igammac im2col imag index index_add index_copy index_fill
    index_put index_reduce index_select instance_norm inverse is_nonzero isclose isfinite isin isinf isnan isneginf
    isposinf istft item kron kthvalue layer_norm lcm ldexp le leaky_relu lerp lgamma lift_fresh_copy linear linspace
    log log10 log1p log2 log_normal log_sigmoid log_sigmoid_forward log_softmax logaddexp logaddexp2 logcumsumexp logdet
    logit logspace logsumexp lstm lt lu_solve lu_unpack masked_fill masked_scatter masked_select matmul matrix_exp max
    max_pool1d max_pool2d max_pool2d_with_indices max_pool3d max_pool3d_with_indices max_unpool2d max_unpool3d maximum
    mean median min minimum mish mm mode mul multinomial mv mvlgamma nan_to_num nanmean nanmedian nanquantile nansum
    narrow native_group_norm native_layer_norm ne neg new_empty new_full new_ones new_zeros nextafter nonzero
    nonzero_static norm normal one_hot ones ones_like ormqr outer pad pdist permute pinverse pixel_shuffle
    pixel_unshuffle poisson polar polygamma pow prelu prod put qr quantile rad2deg rand rand_like randint randint_like
    randn randn_like randperm real reciprocal relu remainder renorm repeat repeat_interleave reshape resolve_conj
    resolve_neg rms_norm roll rot90 round rsqrt rsub scalar_tensor scaled_dot_product_attention scatter scatter_add
    scatter_reduce searchsorted segment_reduce select select_scatter selu sgn sigmoid sign signbit silu sin sinc sinh
    slice slice_scatter slogdet softmax softplus softshrink sort split split_with_sizes sqrt square squeeze stack std
    std_mean stft sub sum svd sym_constrain_range sym_constrain_range_for_size sym_numel sym_size t take tan tanh
    threshold tile to topk trace transpose triangular_solve tril tril_indices triu triu_indices true_divide trunc unbind
    unflatten unfold uniform unsqueeze var var_mean vdot view view_as_complex view_as_real where xlogy zeros zeros_like
    _assert_async _assert_scalar _assert_tensor_metadata _cdist_forward _conj _ctc_loss _embedding_bag
    _embedding_bag_forward_only _histogramdd_bin_edges _histogramdd_from_bin_edges _local_scalar_dense _log_softmax
    _pdist_forward _softmax _standard_gamma _to_copy _trilinear _unique2 _unsafe_view
"""
_ATEN_NAMES = frozenset(_ATEN.split())


def is_allowed(op: str) -> bool:
    if op in PYTHON_OPERATORS:
        return True
    match = re.fullmatch(r"aten\.(\w*[^\W_])\.([A-Za-z]\w*)", op, re.ASCII)  # A trailing underscore means in place.
    if not match or match[2].endswith("out"):
        return False
    name = match[1]
    return name.removesuffix("_copy") in _ATEN_NAMES or name in _ATEN_NAMES or bool(_FAMILY.fullmatch(name))


_FAMILY = re.compile(rf"(?!.*backward)({_ATEN_FAMILIES})(_\w+)?")
