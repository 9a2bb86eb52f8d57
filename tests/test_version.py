import toughen


def test_version_option_prints_the_package_version(shell):
    assert shell("--version").out == f"toughen {toughen.__version__}\n"
