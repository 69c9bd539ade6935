"""Models of scikit-learn, as skl2onnx writes them, must predict what scikit-learn does."""

import numpy as np
import onnx
import pytest
from skl2onnx import to_onnx
from sklearn import ensemble, impute, linear_model, preprocessing, svm, tree
from sklearn.pipeline import make_pipeline

from tests.compiler.frontends.models import (
    TARGETS,
    agrees_with_runtime,
    loaded,
    normal,
    refusal,
    save_onnx,
)

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
ROWS, NEW_ROWS = normal(120, 5), normal(40, 5)
SIGNAL = ROWS[:, 0] + ROWS[:, 1] * ROWS[:, 2]
FEW = {"n_estimators": 7, "max_depth": 4, "random_state": 0}
CLASSIFIERS = {
    "logistic": lambda: make_pipeline(
        preprocessing.StandardScaler(), linear_model.LogisticRegression()
    ),
    "linear svm": svm.LinearSVC,
    "rbf svm": svm.SVC,
    "svm with probabilities": lambda: svm.SVC(kernel="poly", probability=True, random_state=0),
    "tree": lambda: tree.DecisionTreeClassifier(random_state=0),
    "forest": lambda: ensemble.RandomForestClassifier(**FEW),
    "boosting": lambda: ensemble.GradientBoostingClassifier(**FEW),
}
REGRESSORS = {
    "ridge": linear_model.Ridge,
    "sigmoid svm": lambda: svm.SVR(kernel="sigmoid"),
    "forest": lambda: ensemble.ExtraTreesRegressor(**FEW),
    "boosting": lambda: ensemble.GradientBoostingRegressor(**FEW),
    "stump": lambda: tree.DecisionTreeRegressor(min_samples_split=1000),
}


def saved(folder, estimator, rows=ROWS):
    onnx.save(to_onnx(estimator, rows[:1]), folder / "model.onnx")
    return folder / "model.onnx"


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("cuts", [[0], [-1, 0, 1]], ids=["two classes", "four classes"])
@pytest.mark.parametrize("make", CLASSIFIERS.values(), ids=CLASSIFIERS)
def test_a_classifier(tmp_path, make, cuts, target):
    estimator = make().fit(ROWS, np.digitize(SIGNAL, cuts) * 3 + 2)
    labels, scores = loaded(saved(tmp_path, estimator), target=target)[1](NEW_ROWS)
    np.testing.assert_array_equal(labels, estimator.predict(NEW_ROWS))
    if hasattr(estimator, "predict_proba"):
        np.testing.assert_allclose(scores, estimator.predict_proba(NEW_ROWS), atol=1e-4)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("make", REGRESSORS.values(), ids=REGRESSORS)
def test_a_regressor(tmp_path, make, target):
    estimator = make().fit(ROWS, SIGNAL)
    got = loaded(saved(tmp_path, estimator), target=target)[1](NEW_ROWS)
    np.testing.assert_allclose(got[:, 0], estimator.predict(NEW_ROWS), atol=1e-4)


def test_preprocessing_with_missing_values(tmp_path):
    rows = np.where(normal(120, 5, 1)[..., 0] > 1, np.nan, ROWS)
    steps = make_pipeline(
        impute.SimpleImputer(), preprocessing.RobustScaler(), preprocessing.Normalizer("l1")
    ).fit(rows)
    got = loaded(saved(tmp_path, steps), [rows])[1](rows)
    np.testing.assert_allclose(got, steps.transform(rows), atol=1e-5)


def test_categories(tmp_path):
    rows = np.digitize(ROWS[:, :2], [-1, 0, 1]) * 2
    encoder = preprocessing.OneHotEncoder(sparse_output=False, handle_unknown="ignore").fit(rows)
    got = loaded(saved(tmp_path, encoder, rows), [rows])[1](rows + rows // 6)
    np.testing.assert_array_equal(got, encoder.transform(rows + rows // 6))


def test_string_labels_are_refused_with_the_way_out(tmp_path):
    estimator = linear_model.LogisticRegression().fit(ROWS, np.where(SIGNAL > 0, "yes", "no"))
    problem = refusal(saved(tmp_path, estimator)).problem
    assert "classlabels_strings" in problem.detail and "integer labels" in problem.fix


def stump(mode="BRANCH_LEQ", missing=0, no=2, more=""):
    return f"""(float[n, 2] x) => (float y) {{ y = ai.onnx.ml.TreeEnsembleRegressor <n_targets = 2,
        nodes_treeids = [0, 0, 0, 1], nodes_nodeids = [0, 1, 2, 0], nodes_featureids = [1, 0, 0, 0],
        nodes_modes = ["{mode}", "LEAF", "LEAF", "LEAF"], nodes_values = [1.0, 0.0, 0.0, 0.0],
        nodes_truenodeids = [1, 0, 0, 0], nodes_falsenodeids = [{no}, 0, 0, 0],
        nodes_missing_value_tracks_true = [{missing}, 0, 0, 0], target_treeids = [0, 0, 1, 1],
        target_nodeids = [1, 2, 0, 0], target_ids = [0, 1, 0, 1],
        target_weights = [0.2, 0.7, 0.4, 0.1]
        {more}> (x) }}"""


@pytest.mark.parametrize(
    "text",
    [
        stump("BRANCH_LEQ", 1, more=', aggregate_function = "MAX"'),
        stump("BRANCH_LT", 0, more=', aggregate_function = "MIN", base_values = [1.0, 2.0]'),
        stump("BRANCH_GTE", 1, more=', aggregate_function = "AVERAGE"'),
        stump("BRANCH_GT", 0, more=', post_transform = "SOFTMAX_ZERO"'),
        stump("BRANCH_EQ", 1, more=', post_transform = "PROBIT", base_values = [0.1, 0.1]'),
        stump("BRANCH_NEQ", 0, more=', post_transform = "LOGISTIC"'),
    ],
    ids=range(6),
)
def test_each_rule_of_a_tree_at_its_threshold_and_at_nan(tmp_path, text):
    model, rows = save_onnx(tmp_path, text), np.array([[0, v] for v in (0, 1, 2, np.nan)], "f")
    agrees_with_runtime(loaded(model)[1], model, (rows,))


@pytest.mark.parametrize(("no", "cause"), [(0, "has a cycle"), (9, "a node that it does not have")])
def test_a_tree_that_no_walk_gets_through_is_refused(tmp_path, no, cause):
    assert cause in refusal(save_onnx(tmp_path, stump(no=no))).problem.detail
