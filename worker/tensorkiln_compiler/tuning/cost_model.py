"""Learns from timed schedules which of MetaSchedule's next proposals are worth timing.

TVM's own model needs xgboost. Its two distributions share one folder, so whichever we named would
overwrite a user's copy of the other.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm_ffi
from sklearn.ensemble import ExtraTreesRegressor
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms


@derived_object
class TreeModel(ms.cost_model.PyCostModel):
    """Scores a schedule by its speed over the best known of its kernel, from 0 to 1."""

    def __init__(self, warm_up: int) -> None:
        super().__init__()
        self._warm_up = warm_up
        self._extractor = ms.feature_extractor.PerStoreFeature()
        self._random = np.random.default_rng(0)
        # For each kernel, its timed schedules' features and speeds.
        self._timed: dict[int, list[tuple[np.ndarray, float]]] = {}
        self._trees: ExtraTreesRegressor | None = None
        self._trained_on = 0

    def update(self, context: Any, candidates: Sequence[Any], results: Sequence[Any]) -> None:
        speeds = [1 / float(each.run_secs[0]) if each.run_secs else 0 for each in results]
        timed = self._timed.setdefault(tvm_ffi.structural_hash(context.mod), [])
        timed += zip(self._features(context, candidates), speeds, strict=True)
        count = sum(map(len, self._timed.values()))
        # Training takes from the budget, so it waits for a fifth more to learn from.
        if count >= max(self._warm_up, 1.2 * self._trained_on):
            self._train()
            self._trained_on = count

    def predict(self, context: Any, candidates: Sequence[Any]) -> np.ndarray:
        if self._trees is None:
            return self._random.uniform(size=len(candidates))
        return np.asarray(self._trees.predict(self._features(context, candidates)), np.float64)

    def _train(self) -> None:
        features, scores = [], []
        for timed in filter(None, self._timed.values()):
            best = max(speed for _, speed in timed) or 1
            features += [row for row, _ in timed]
            scores += [speed / best for _, speed in timed]
        trees = ExtraTreesRegressor(64, max_features=0.3, random_state=0)
        self._trees = trees.fit(np.array(features), scores)

    def _features(self, context: Any, candidates: Sequence[Any]) -> list[np.ndarray]:
        """TVM describes each store of a schedule. A tree needs one row, whatever their number."""
        rows = []
        for described in self._extractor.extract_from(context, candidates):
            stores = np.nan_to_num(described.numpy().astype(np.float32))
            rows.append(np.concatenate([stores.max(0, initial=0), stores.sum(0)]))
        return rows
