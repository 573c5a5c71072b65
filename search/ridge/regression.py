"""Ridge regression, with its cross-validation in closed form."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..data.series import Floats, Rows

Matrix = NDArray[np.float64]
_PENALTIES = np.logspace(-6, 2, 9)  # for features whose mean squared norm is 1
MAX_FITTED = 1000  # rows whose outputs are returned
_MAX_IN_FLOAT64 = 1 << 21  # values of the features


@dataclass(frozen=True)
class Ridge:
    """The fit is ((features - mean) * gain) @ weights + bias."""

    mean: Floats
    gain: Floats
    weights: Matrix
    bias: Matrix
    penalty: float
    fitted: Matrix  # the outputs for the first rows that it was fitted to
    held_out: list[Matrix]  # those for each fold, from a fit without that fold


def fit_ridge(
    features: Floats, targets: NDArray[Any], weights: Matrix, folds: Sequence[tuple[Rows, Rows]]
) -> Ridge:
    """Fit all rows, with the penalty that predicts the folds best. This overwrites `features`.

    A fold is a pair: the rows to leave out, and those of them to predict. `weights` scale each
    row's squared error. The bias has no penalty.
    """
    weights = weights.clip(1e-6 * weights.mean())
    roots = np.sqrt(weights / weights.mean())[:, None]
    mean, gain = _standardise(features, weights)
    features *= roots
    x = features.astype(np.float64) if features.size <= _MAX_IN_FLOAT64 else features
    basis, variances = _left_singular_vectors(x)
    basis = np.hstack([basis, roots / np.sqrt(len(roots))], dtype=basis.dtype)
    # In this orthonormal basis, a penalty p adds p / variance to the diagonal of the normal matrix.
    inverses, wanted = np.append(1 / variances, 0), np.multiply(targets, roots, dtype=basis.dtype)
    moments = np.asarray(basis.T @ wanted, np.float64)
    outputs: list[list[Matrix]] = [[] for _ in _PENALTIES]
    for left_out, predicted in folds:
        part = basis[left_out].astype(np.float64)
        fits = _fits_without(part, moments - part.T @ wanted[left_out], inverses, basis[predicted])
        for own, fit in zip(outputs, fits, strict=True):
            own.append((fit / roots[predicted]).astype(basis.dtype))
    rows = np.concatenate([predicted for _, predicted in folds])
    errors = [np.square(np.vstack(own) * roots[rows] - wanted[rows]).sum() for own in outputs]
    best = int(np.nanargmin(errors))
    coefficients = moments / (1 + _PENALTIES[best] * inverses[:, None])
    dual = basis @ (coefficients * inverses[:, None]).astype(basis.dtype)
    return Ridge(
        mean,
        gain,
        np.asarray((dual.T.astype(x.dtype) @ x).T, np.float64),
        coefficients[-1] / np.sqrt(len(roots)),
        float(_PENALTIES[best]),
        basis[:MAX_FITTED] @ coefficients.astype(basis.dtype) / roots[:MAX_FITTED],
        outputs[best],
    )


def _fits_without(
    part: Matrix, moments: Matrix, inverses: Matrix, predicted: NDArray[np.floating]
) -> list[Matrix]:
    """Return the predictions at each penalty, of a fit without the rows `part` of the basis."""
    fits = []
    normal = part.T @ part if len(part) >= part.shape[1] else None
    for penalty in _PENALTIES:
        diagonal = 1 + penalty * inverses
        if normal is not None:
            coefficients = np.linalg.solve(np.diag(diagonal) - normal, moments)
        else:  # Woodbury's identity leaves a system with one row for each that is left out.
            scaled = part / np.sqrt(diagonal)
            coefficients = moments / diagonal[:, None]
            rest = np.linalg.solve(np.eye(len(part)) - scaled @ scaled.T, part @ coefficients)
            coefficients += part.T @ rest / diagonal[:, None]
        fits.append(predicted @ coefficients)
    return fits


def _standardise(features: Floats, weights: Matrix) -> tuple[Floats, Floats]:
    """Centre the features and give the rows a mean squared norm of 1. Return the mean and gain."""
    shares = (weights / weights.sum()).astype(np.float32)
    mean = shares @ features
    features -= mean
    features -= (rest := shares @ features)  # what rounding has left of the mean
    deviation = np.sqrt(np.einsum("ij,ij->j", features, features) / len(features))
    varies = deviation > 1e-6 * abs(mean)
    # The floor keeps a feature that hardly varies in training from swamping the others later.
    floor = 0.01 * np.median(deviation[varies]) if varies.any() else 1
    gain = (varies / (deviation + floor) / np.sqrt(max(varies.sum(), 1))).astype(np.float32)
    features *= gain
    return mean + rest, gain


def _left_singular_vectors(x: NDArray[Any]) -> tuple[NDArray[np.floating], Matrix]:
    """Return those whose squared singular values are above the rounding errors, and these."""
    is_wide = len(x) <= x.shape[1]
    variances, vectors = np.linalg.eigh((x @ x.T if is_wide else x.T @ x).astype(np.float64))
    kept = variances > max(1e-9, np.finfo(x.dtype).eps) * variances[-1] + 1e-12
    variances, vectors = variances[kept], vectors[:, kept]
    if is_wide:
        return vectors, variances
    return x @ (vectors / np.sqrt(variances)).astype(x.dtype), variances
