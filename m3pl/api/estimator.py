"""`m3pl.fit` as a scikit-learn estimator."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from clip_patch.errors import InputError
from clip_patch.weights.sources import SIGLIP
from m3pl.api.fit import AUTO, fit
from m3pl.data.examples import label_names


class FewShotClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """X holds images and y their class names. It answers with one of those, and never with "unknown"."""

    def __init__(
        self,
        method: str = AUTO,
        backbone: str = SIGLIP,
        budget: float | None = None,
        seed: int = 0,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self.method, self.backbone, self.budget, self.seed, self.settings = method, backbone, budget, seed, settings

    def fit(self, X: Any, y: Any) -> FewShotClassifier:
        labels = list(y)
        each = list(map(label_names, labels))
        if not all(own and np.ndim(label) == 0 for own, label in zip(each, labels, strict=True)):
            raise InputError("The estimator takes one label for every image. For several or none, use m3pl.fit.")
        self.classifier_ = fit(X, labels, **self.get_params())
        if self.classifier_.report.was_interrupted:  # a search must not go on with half a model
            raise KeyboardInterrupt
        self.classes_, first = np.unique(labels, return_index=True)
        order = sorted({own for own in each if own})  # as the classifier has its classes
        self._columns = [order.index(each[row] or ()) for row in first]
        return self

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        check_is_fitted(self)
        chances: NDArray[np.float64] = self.classifier_.logits(X).cpu().double().softmax(1).numpy()
        return chances[:, self._columns]

    def predict(self, X: Any) -> NDArray[Any]:
        best = self.predict_proba(X).argmax(1)
        return np.asarray(self.classes_[best])
