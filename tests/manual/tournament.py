from manual import write_checkout


def prepare():
    write_checkout(digits=2)


def check(names):
    assert list(names["standings"].scores["defense"]) == ["robust", "jpeg"] and not names["standings"].incidents
