"""The operations that jaxmc's speed-ups are known to be safe for. Any other is left to plain `vmap` and `jit`."""

_ARITHMETIC = """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e cbrt
    ceil clamp clz complex conj cos cosh cospi digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma
    fmuladd ge gt igamma igamma_grad_a igammac imag integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic
    lt lt_to max min mul mulhi ne neg nextafter not one_minus_square or polygamma polynomial population_count pow real
    reduce_precision regularized_incomplete_beta rem round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sinpi sqrt square sub tan tanh tanpi xor zeta
"""
_ARRAYS = """
    bitcast_convert_type broadcast_in_dim concatenate convert_element_type copy device_put dynamic_slice
    dynamic_update_slice empty gather iota pad reshape rev scatter scatter-add scatter-max scatter-min scatter-mul
    scatter-sub slice sort split squeeze stack stage tile top_k transpose unstack
"""
_REDUCTIONS = """
    argmax argmin conv_general_dilated cumlogsumexp cummax cummin cumprod cumsum dot_general reduce reduce_and
    reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_window reduce_window_max reduce_window_min
    reduce_window_sum reduce_xor select_and_gather_add select_and_scatter_add
"""
_LINEAR_ALGEBRA = """
    cholesky eig eigh geqp3 geqrf hessenberg householder_product lu lu_pivots_to_permutation ormqr qr schur svd
    triangular_solve tridiagonal tridiagonal_solve
"""
_RANDOM = """
    random_bits random_clone random_fold_in random_gamma random_seed random_split random_unwrap random_wrap threefry2x32
"""
# These hold further operations, which count too, or only annotate a value.
_CONTROL = """
    call call_hi_primitive closed_call cond custom_jvp_call custom_linear_solve custom_vjp_call eval_jaxpr jit name
    optimization_barrier platform_index remat2 scan stop_gradient while xla_metadata_value
"""

# Several threads may run these at once.
THREAD_SAFE = {
    "custom_vmap_call",
    *f"{_ARITHMETIC} {_ARRAYS} {_REDUCTIONS} {_LINEAR_ALGEBRA} {_RANDOM} {_CONTROL}".split(),
}

# These are pure, and give the same values whichever of their operands have a chain axis.
INTERPRETABLE = THREAD_SAFE - {"custom_vmap_call"} | {"fft"}

# Each entry of their result is made from the same entry of each operand, or from its only one along an axis.
ELEMENTWISE = frozenset(_ARITHMETIC.split())
