"""The demo's two digit classifiers, for the TOML files beside this one."""

from feint import demo


def plain():
    return demo.plain_model()


def robust():
    return demo.robust_model()
