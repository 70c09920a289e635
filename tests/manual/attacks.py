import feint


def check(names):
    assert names["result"].robust_accuracy < 0.2 < names["result"].clean_accuracy
    aimed = feint.attack(names["model"], (names["x"], names["y"]), feint.L2(6), names["Momentum"](), target=3)
    assert (names["model"](aimed.adversarial).argmax(1) == 3).all()
