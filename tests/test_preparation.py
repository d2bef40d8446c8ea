"""What sites agree on, and what they tell to get there."""

import numpy as np
import pandas as pd
import pytest
import torch
from hospitals import agree, holdings_of, patients
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import StandardScaler

from fedcore.errors import BadData, Refused
from fedcore.preparing.agreement import Mismatch
from fedcore.preparing.encoding import encode_holding
from fedcore.preparing.moments import moments_of


def four(count=200):
    return {site: patients(count, seed) for seed, site in enumerate(["east", "north", "south", "west"])}


def features_of(preparation):
    return {feature.name: feature for feature in preparation.features}


def test_four_untidy_sites_get_one_encoding_with_the_pooled_statistics():
    frames = four()
    frames["north"] = frames["north"].query("smoker != 'former' and diagnosis != 'Malignant'")
    untidy = frames | {"south": frames["south"].iloc[:, ::-1].rename(columns=str.upper)}
    holdings = holdings_of(untidy)
    preparation, remarks, _ = agree(holdings)
    features = features_of(preparation)
    assert list(features) == ["admitted", "age", "city", "marker", "smoker", "weight"]
    assert dict(preparation.left_out) == {"Patient ID": "identifiers", "story": "free text"}
    assert features["smoker"].levels == ("current", "former", "never")
    assert preparation.target.classes == ("Bénin", "Healthy", "Malignant")
    assert [name for name, feature in features.items() if feature.log] == ["marker"]
    assert not remarks

    pooled = pd.concat(frames[site].iloc[holdings[site].train] for site in frames)
    scaled = SimpleImputer().fit_transform(StandardScaler().fit_transform(pooled[["age", "weight"]]))
    random = np.random.default_rng(0)
    inputs = torch.cat([encode_holding(holdings[site], preparation, random)[0].inputs for site in frames])
    np.testing.assert_allclose(inputs[:, [1, -2]], scaled, atol=1e-5)
    np.testing.assert_array_equal(inputs[:, -1], pooled.weight.isna())
    np.testing.assert_array_equal(inputs[:, 6:9], pd.get_dummies(pooled.smoker))
    assert features["marker"].center == pytest.approx(np.log1p(pooled.marker).mean(), rel=0.01)


def test_no_identifier_rare_value_or_extreme_leaves_a_site():
    frames = four()
    north = frames["north"]
    north.loc[:3, "city"], north.loc[7, "age"] = "Tristan da Cunha", 987_654
    for frame in frames.values():
        frame["rare flag"] = 0.0
    north.loc[11, "rare flag"] = 4242
    holdings = holdings_of(frames)
    assert {7, 11} <= set(holdings["north"].train)
    preparation, _, told = agree(holdings)
    words = "".join(findings.model_dump_json() for findings in told["north"])
    assert not any(secret in words for secret in ("Tristan", "P1-", "came in"))
    age, flag = (told["north"][2].features[place] for place in (1, 4))
    assert age[2] / age[0] < 90
    assert flag[2:] == (0,) * 5
    assert dict(preparation.left_out)["rare flag"] == "nearly always the same"


def test_one_patients_many_visits_make_no_value_common_and_stay_on_one_side():
    visits = patients(60).loc[lambda frame: frame.index.repeat(8)].reset_index(drop=True)
    visits.loc[visits["Patient ID"] < "P0-00003", "city"] = "Tristan da Cunha"
    holdings = holdings_of({"a": visits})
    assert "Tristan da Cunha" not in features_of(agree(holdings)[0])["city"].levels
    sides = [set(visits["Patient ID"][rows]) for rows in holdings["a"][1:]]
    assert list(map(len, sides)) == [48, 6, 6]


def test_a_tiny_site_tells_no_statistic_and_still_trains():
    holdings = holdings_of(four() | {"clinic": patients(8, seed=9)})
    preparation, remarks, told = agree(holdings)
    _, levels, sums = told["clinic"]
    assert not any(levels.features)
    assert not any(map(any, [*sums.features, sums.target]))
    assert "site clinic" in remarks[0]
    assert (
        encode_holding(holdings["clinic"], preparation, np.random.default_rng(0))[0].inputs.isfinite().all()
    )
    with pytest.raises(Refused, match="No site has 10"):
        agree({"clinic": holdings["clinic"]})


@pytest.mark.parametrize("seed", range(5))
def test_sums_are_exact_for_ordinary_values(seed):
    values = np.random.default_rng(seed).normal(1e6, 3, 500)
    assert moments_of(values).spread() == pytest.approx((values.mean(), values.std()), rel=1e-3)


@pytest.mark.parametrize(
    ("name", "values", "kept"),
    [
        ("MRN", np.arange(200) * 7919 % 1009, False),
        ("anything", np.arange(200), False),
        ("kennung", np.random.default_rng(0).integers(10**8, 10**9, 200), False),
        ("firstName", ["Ann", "Bo"] * 100, False),
        ("notes", ["seen by Dr X", "none"] * 100, False),
        ("patient_code", [f"M{n % 25}" for n in range(200)], False),
        ("wer", [f"Person {n // 8}" for n in range(200)], False),
        ("PID", np.arange(200) % 2, True),
        ("ticked", [1, None] * 100, True),
        ("admission_type_id", np.arange(200) % 4, True),
        ("body mass index", np.linspace(18, 40, 200), True),
        ("lipid", np.arange(200) % 50, True),
        ("income", np.random.default_rng(0).integers(20_000, 200_000, 200), True),
    ],
)
def test_identifiers_are_told_from_measurements(name, values, kept):
    preparation, *_ = agree(holdings_of({"a": patients(200).assign(**{name: values})}))
    assert (name in features_of(preparation)) is kept
    assert (name in dict(preparation.left_out)) is not kept


def test_codes_and_words_in_one_column_become_categories():
    frames = {site: frame.assign(stage=np.arange(200) % 3) for site, frame in four().items()}
    frames["west"]["stage"] = ["1.0", "2a"] * 100
    assert features_of(agree(holdings_of(frames))[0])["stage"].levels == ("0", "1", "2", "2a")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda f: f.drop(columns="age"), BadData, "no column 'age'"),
        (lambda f: f.rename(columns={"marker": "markr"}), BadData, "If 'markr' is that column"),
        (lambda f: f.assign(age=["old", "young"] * 100), BadData, "'age' holds text"),
        (lambda f: f.assign(admitted=f.age + 44_000), BadData, "'admitted' holds numbers"),
        (lambda f: f.assign(diagnosis=f.age % 2), Mismatch, "'diagnosis' has the classes 0, 1"),
        (lambda f: f.assign(diagnosis=f.diagnosis.str[0]), Mismatch, "classes B, H, M"),
        (lambda f: f.assign(diagnosis=f["Patient ID"]), BadData, "too many different values"),
        (
            lambda f: f.assign(diagnosis=["Healthy, see Mrs P3-1 of ward 12 today", *f.diagnosis[1:]]),
            BadData,
            "a remark",
        ),
        (lambda f: f.assign(city=["AA", "Aa", "aa", "aa"] * 50), BadData, "only in letter case"),
    ],
)
def test_a_mismatch_names_the_column(change, error, message):
    frames = four()
    with pytest.raises(error, match=message) as caught:
        agree(holdings_of(frames | {"west": change(frames["west"])}))
    assert getattr(caught.value, "site", "west") == "west"
    assert not any(value in getattr(caught.value, "told", "") for value in ("young", "P3-", "440"))


def test_what_is_odd_but_workable_is_said():
    frames = four()
    frames["west"] = frames["west"].assign(weight=frames["west"].weight * 1000, ward=3, city=["A", "B"] * 100)
    preparation, remarks, _ = agree(holdings_of(frames))
    assert dict(preparation.left_out)["ward"] == "missing at sites east, north, south"
    assert "'city' has no value in common between site west" in remarks[0]
    assert "'weight' is" in remarks[1] and "as large at site west" in remarks[1]
    with pytest.raises(Refused, match="Did you mean 'weight'"):
        agree(holdings_of(frames), drop="wieght")
