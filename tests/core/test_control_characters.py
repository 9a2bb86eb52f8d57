import pytest

from toughen import ToughenError
from toughen.core import progress

NAME = "a\x1b[2J\x9b\x07\r\n\u202eZoë 100%"
ESCAPED_NAME = r"a\x1b[2J\x9b\x07\r\n\u202eZoë 100%"


def test_log_records_are_escaped_for_every_handler(caplog):
    progress.logger.warning(NAME)
    progress.logger.warning("%s", NAME)
    assert caplog.messages == [ESCAPED_NAME, ESCAPED_NAME]


def test_errors_are_escaped_once():
    assert str(ToughenError(str(ToughenError(NAME)))) == ESCAPED_NAME


def test_progress_titles_are_escaped(monkeypatch, capsys):
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    assert list(progress.track_progress([1], NAME, 1)) == [1]
    assert capsys.readouterr().err.startswith(ESCAPED_NAME)


@pytest.mark.parametrize("arguments", [[NAME], ["demo", f"--{NAME}"], ["demo", NAME], ["calibrate", NAME]])
def test_command_line_errors_contain_no_terminal_control_code(shell, arguments):
    result = shell(*arguments)
    assert result.status == 2
    assert r"a\x1b[2J" in result.err
    assert not set(result.err) & set("\x1b\x9b\x07\r")
