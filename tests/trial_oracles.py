"""Reference-based imputation and the shared-parameter likelihood, subject by subject in plain NumPy."""

import numpy as np
from scipy import special, stats


def unstructured(parameters):
    """The same matrix for every arm."""
    cov = np.zeros((4, 4), parameters.dtype)
    cov[np.tril_indices(4)] = parameters
    return np.array([cov + np.tril(cov, -1).T] * 3)


def ar1_by_arm(parameters):
    lags = np.abs(np.subtract.outer(range(4), range(4)))
    return np.array([variance * rho**lags for variance, rho in parameters.reshape(3, 2)])


def design(arm, base):
    """(N, L, p): a mean for each arm and a slope on the baseline, at each visit."""
    return np.array([np.kron(np.eye(4), row) for row in np.column_stack([np.eye(3)[arm], base])])


def reml(x, y, arm, covariance, parameters):
    """Fisher scoring on the dense covariance of all the outcomes."""
    subject, visit = np.nonzero(~np.isnan(y))
    x, y, same = x[subject, visit], y[subject, visit], subject[:, None] == subject

    cells = 16 * arm[subject][:, None] + 4 * visit[:, None] + visit

    for _ in range(200):
        precision = np.linalg.inv(same * covariance(parameters).take(cells))
        solver = np.linalg.solve(x.T @ precision @ x, x.T @ precision)
        projection = precision - precision @ x @ solver
        slopes = np.array([covariance(parameters + 1e-20j * e).imag.ravel() * 1e20 for e in np.eye(len(parameters))])
        row, column = np.nonzero(same)
        entries = slopes[:, cells[row, column]]
        images = np.array([np.bincount(row, entry * (projection @ y)[column]) for entry in entries])
        score = images @ projection @ y - entries @ projection[row, column]
        step = np.linalg.solve(images @ projection @ images.T, score)  # by the average information
        if step @ score < 1e-13:
            return solver @ y, parameters
        parameters = parameters + step / max(1, np.sqrt(step @ score) / 2)
    raise AssertionError("The oracle did not converge.")


def joint_normal(mean, cov, reference_mean, reference_cov, first, strategy):
    """A subject's distribution, built from that before the event and that of the rest given it."""
    if strategy == "mar":
        return mean, cov
    a, b = slice(first), slice(first, None)
    slopes = np.linalg.solve(reference_cov[a, a], reference_cov[a, b]).T
    rest = reference_cov[b, b] - slopes @ reference_cov[a, b]
    gain = (mean - reference_mean)[a]
    kept = {"j2r": 0, "cir": gain[-1] if first else 0, "cr": slopes @ gain}[strategy]
    cross = slopes @ cov[a, a]
    return np.r_[mean[a], reference_mean[b] + kept], np.block([[cov[a, a], cross.T], [cross, rest + cross @ slopes.T]])


def conditional_means(y, arm, base, beta, covs, first, strategies):
    filled, means, references = y.copy(), design(arm, base) @ beta, design(0 * arm, base) @ beta
    for i in np.flatnonzero(np.isnan(y).any(1)):
        mean, cov = joint_normal(means[i], covs[arm[i]], references[i], covs[0], first[i], strategies[i])
        seen = ~np.isnan(y[i])
        filled[i] = mean + cov[:, seen] @ np.linalg.solve(cov[seen][:, seen], (y[i] - mean)[seen])
    return filled


def jackknife(estimates):
    """From the estimate with everyone, and then those without each subject."""
    return estimates[0], np.std(estimates[1:], axis=0) * np.sqrt(len(estimates) - 2)


def shared_loglik(y, x, z, w, beta, cov, variance, alpha, eta, gamma):
    """By a dense grid over both random effects. y is (N, L), and alpha is NaN where nobody is at risk."""
    axis = np.arange(-7, 7, 0.14)
    u = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    b, prior, total = u @ np.linalg.cholesky(cov).T, stats.norm.logpdf(u).sum(1) + 2 * np.log(0.14), 0.0
    shared = b @ (gamma / np.sqrt(np.diagonal(cov)))
    for row, own_x, own_w in zip(y, x, w, strict=True):
        seen = np.flatnonzero(~np.isnan(row))
        residuals = row[seen] - own_x[seen] @ beta - b @ z[seen].T
        density = prior - ((residuals**2).sum(1) / variance + len(seen) * np.log(2 * np.pi * variance)) / 2
        first = seen.max(initial=-1) + 1
        for j in np.flatnonzero(~np.isnan(alpha[: first + 1])):
            density += special.log_expit((alpha[j] + own_w @ eta + shared) * (1 if j == first else -1))
        total += special.logsumexp(density)
    return total
