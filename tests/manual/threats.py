from manual import write_checkout


def prepare():
    write_checkout(digits=2)


def check(names):
    assert names["result"].robust_accuracy < names["result"].clean_accuracy
