"""Activation functions on one float32 SIMD vector."""

from longread_kernels.cpu.jit import compile_helper
from longread_kernels.cpu.simd import LOG2_E, Vector, compute_abs, compute_exp2, compute_fma, compute_max, splat_scalar
from longread_kernels.operators import Activation

_GELU = int(Activation.GELU)
_GELU_TANH = int(Activation.GELU_TANH)
_QUICK_GELU = int(Activation.QUICK_GELU)
_SWIGLU = int(Activation.SWIGLU)


@compile_helper
def _multiply_by_sigmoid(x: Vector, exponent: Vector) -> Vector:
    """Return x / (1 + 2^-exponent). `exponent` is clamped from below so that the power stays finite."""
    return x / (splat_scalar(1.0) + compute_exp2(splat_scalar(0.0) - compute_max(exponent, splat_scalar(-126.0))))


@compile_helper
def _compute_gelu(x: Vector) -> Vector:
    """Return the erf form of GELU. The normal tail is Abramowitz and Stegun's formula 26.2.17, accurate to 7.5e-8."""
    magnitude = compute_abs(x)
    t = splat_scalar(1.0) / compute_fma(magnitude, splat_scalar(0.2316419), splat_scalar(1.0))
    series = compute_fma(t, splat_scalar(1.330274429), splat_scalar(-1.821255978))
    series = compute_fma(series, t, splat_scalar(1.781477937))
    series = compute_fma(series, t, splat_scalar(-0.356563782))
    series = compute_fma(series, t, splat_scalar(0.319381530)) * t
    density = compute_exp2(x * x * splat_scalar(-0.5 * LOG2_E)) * splat_scalar(0.3989422804014327)
    return compute_max(x, splat_scalar(0.0)) - magnitude * series * density


@compile_helper
def apply_activation(x: Vector, activation: int) -> Vector:
    """Return the `Activation` of `x`. For SwiGLU this is SiLU of the gate, to be multiplied by the up projection."""
    if activation == _GELU:
        return _compute_gelu(x)
    if activation == _GELU_TANH:  # 0.5 * (1 + tanh(u)) equals sigmoid(2 * u).
        scale = 2 * LOG2_E * 0.7978845608028654
        return _multiply_by_sigmoid(x, x * compute_fma(x * x, splat_scalar(0.044715 * scale), splat_scalar(scale)))
    if activation == _QUICK_GELU:
        return _multiply_by_sigmoid(x, x * splat_scalar(1.702 * LOG2_E))
    if activation == _SWIGLU:
        return _multiply_by_sigmoid(x, x * splat_scalar(LOG2_E))
    return x
