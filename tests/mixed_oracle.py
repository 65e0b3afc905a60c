"""A linear mixed model by its definition, with the n x n covariance matrix written out."""

import numpy as np
import pandas as pd


def trial(seed=0, subjects=30, visits=4):
    """Unbalanced rows of subjects in sites, seen by raters, with gaps in y."""
    rng = np.random.default_rng(seed)
    subject, visit = np.divmod(np.arange(subjects * visits), visits)
    rater, n = rng.integers(7, size=len(subject)), len(subject)
    data = pd.DataFrame({"id": subject, "site": subject // 5, "rater": rater, "visit": visit, "arm": subject % 2})
    data = data.assign(t=visit + 0.6 * rng.random(n), x=rng.normal(size=n) + 0.2 * data["site"], w=0.5 + rng.random(n))
    noise = (
        rng.normal(size=(subjects, visits))
        @ np.linalg.cholesky(0.5 ** np.abs(np.subtract.outer(*[range(visits)] * 2))).T
    )
    b = rng.normal(size=(2, subjects))
    y = 3 + data["t"] + 1.5 * b[0, subject] + 0.7 * b[1, subject] * data["t"] + noise.ravel()
    y += np.cos(rater) * 2 + np.sin(3 * rater) * data["x"] + 3 * np.cos(2 * data["site"])
    return data.assign(y=y.where(rng.random(n) > 0.15)).sample(frac=1, random_state=seed)


class Dense:
    """`terms` lists (grouping, effects), and `residual` maps rows to the residuals' covariance given its parameters.

    The parameters are each term's variances and covariances, and then the residual's.
    """

    def __init__(self, data, fixed, terms, residual=None, weighted=False):
        self.data = data = data.dropna(subset="y").assign(Intercept=1.0)
        self.x, self.y = data[["Intercept", *fixed]].to_numpy(), data["y"].to_numpy()
        self.terms, self.residual = terms, residual or (lambda d, v: v[0] * np.eye(len(d)))
        self.root = data["w"].to_numpy() ** -0.5 if weighted else np.ones(len(data))
        own = [pd.get_dummies(data[g]).to_numpy(float)[:, :, None] * data[e].to_numpy()[:, None] for g, e in terms]
        self.z = np.hstack([np.empty((len(data), 0)), *(z.reshape(len(data), -1) for z in own)])

    def parameters(self, fit):
        parts = [fit.random_cov(g).loc[e, e].to_numpy()[np.tril_indices(len(e))] for g, e in self.terms]
        return np.concatenate([*parts, fit.components.filter(like="[Residual", axis=0)["estimate"]])

    def matrices(self, parameters):
        """G of all the effects, and R."""
        from scipy.linalg import block_diag

        blocks = [np.empty((0, 0))]
        for grouping, effects in self.terms:
            cov, cells = np.zeros((len(effects),) * 2), np.tril_indices(len(effects))
            cov[cells] = cov.T[cells] = parameters[: len(cells[0])]
            parameters = parameters[len(cells[0]) :]
            blocks.append(np.kron(np.eye(self.data[grouping].nunique()), cov))
        return block_diag(*blocks), self.residual(self.data, parameters) * np.outer(self.root, self.root)

    def v(self, parameters):
        g, r = self.matrices(parameters)
        return self.z @ g @ self.z.T + r

    def gls(self, parameters, keep=slice(None)):
        """beta, its covariance, and the BLUPs, from the rows `keep`."""
        x, y, inverse = self.x[keep], self.y[keep], np.linalg.inv(self.v(parameters)[keep][:, keep])
        cov = np.linalg.inv(x.T @ inverse @ x)
        beta = cov @ x.T @ inverse @ y
        return beta, cov, self.matrices(parameters)[0] @ self.z[keep].T @ inverse @ (y - x @ beta)

    def llf(self, parameters, reml):
        v, (beta, cov, _) = self.v(parameters), self.gls(parameters)
        r, df = self.y - self.x @ beta, len(self.y) - reml * len(beta)
        logdet = np.linalg.slogdet(v)[1] - reml * np.linalg.slogdet(cov)[1]
        return -(df * np.log(2 * np.pi) + logdet + r @ np.linalg.solve(v, r)) / 2


def slopes(function, point, step=1e-4):
    """Central differences along each coordinate."""
    return np.array(
        [(function(point + move) - function(point - move)) / (2 * step) for move in step * np.eye(len(point))]
    )


def same(data, name):
    return np.equal.outer(*[data[name].to_numpy()] * 2)


def distance(data, name):
    return np.abs(np.subtract.outer(*[data[name].to_numpy()] * 2))


def ar1_by_arm(data, v):
    variance, rho = v.reshape(2, 2)[data["arm"]].T
    return same(data, "id") * variance * rho ** distance(data, "visit")
