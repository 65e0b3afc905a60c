"""Split R-hat and effective sample size (Vehtari, Gelman, Simpson, Carpenter and Buerkner), in NumPy or under jit."""

from typing import Any

from jaxmiss.kernels.numerics.status import Status

GOOD_R_HAT, BAD_R_HAT = 1.05, 1.2
GOOD_ESS = 100  # for two chains or more; a single chain needs half


def split(draws: Any, xp: Any) -> Any:
    """The halves (..., 2 chains, draws / 2) of the chains (..., chains, draws)."""
    half = draws.shape[-1] // 2
    return xp.concatenate([draws[..., :half], draws[..., -half:]], axis=-2)


def of_halves(halves: Any, xp: Any) -> tuple[Any, Any]:
    """R-hat and the effective sample size of chains that are already split."""
    m, n = halves.shape[-2:]
    means = halves.mean(-1, keepdims=True)
    length = 1 << (2 * n - 1).bit_length()
    spectrum = xp.fft.rfft(halves - means, length)
    covariance = xp.fft.irfft((spectrum.real**2 + spectrum.imag**2).mean(-2), length)[..., :n] / n
    within = covariance[..., :1] * n / (n - 1)
    total = covariance[..., :1] + means.var(-2, ddof=1)
    correlation = xp.where(xp.arange(n) == 0, 1.0, 1 - (within - covariance) / total)
    # Geyer's initial monotone sequence: sums of neighbouring lags, made to decrease, while they are positive.
    pairs = correlation[..., : n - 1 : 2] + correlation[..., 1::2]
    time = 2 * xp.maximum(xp.minimum.accumulate(pairs, axis=pairs.ndim - 1), 0.0).sum(-1) - 1
    return xp.sqrt(total / within)[..., 0], m * n / xp.maximum(time, 1 / xp.log10(m * n))


def mixing(draws: Any, xp: Any) -> tuple[Any, Any]:
    """R-hat and the effective sample size of `draws` (..., chains, draws)."""
    return of_halves(split(draws, xp), xp)


def status(r_hat: Any, ess: Any, chains: int, watched: Any) -> Any:
    """``not_converged`` if the chains disagree, and ``unreliable`` if they only roughly agree or say too little."""
    agree = (~watched | (r_hat <= BAD_R_HAT)).all()
    good = (~watched | ((r_hat <= GOOD_R_HAT) & (ess >= GOOD_ESS * min(chains, 2) / 2))).all()
    return (~agree * int(Status.NOT_CONVERGED) + (agree & ~good) * int(Status.UNRELIABLE)).astype("int8")
