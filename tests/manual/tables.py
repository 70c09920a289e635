import skops.io
from sklearn.datasets import load_wine
from sklearn.ensemble import RandomForestClassifier


def prepare():
    wine = load_wine(as_frame=True)
    skops.io.dump(RandomForestClassifier(5, max_depth=3, random_state=0).fit(wine.data, wine.target), "forest.skops")
    wine.frame[::10].to_csv("wine.csv", index=False)


def check(names):
    for name in ("result", "limited", "proof", "pruned"):
        assert 0 < names[name].certified_accuracy == names[name].robust_accuracy < names[name].clean_accuracy, name
    assert (names["limited"].adversarial.magnesium % 1 == 0).all() and len(names["kept"][0]) < 89
