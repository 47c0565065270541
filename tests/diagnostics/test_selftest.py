import os

from pumice.diagnostics.selftest import Outcome, selftest


def faulty_driver(name, device):
    disabled = os.environ["PUMICE_DISABLE"].split(",")
    if name == "crashes":
        os._exit(3)
    return Outcome(name, "wrong" if name == "needs a switch" and "subgroup_ops" not in disabled else "")


def test_a_failure_gets_its_switch_and_a_crash_loses_nothing(monkeypatch, request):
    monkeypatch.delenv("PUMICE_DISABLE", raising=False)
    monkeypatch.syspath_prepend(request.config.rootpath)
    cured, crashed, fine = selftest(["needs a switch", "crashes", "fine"], faulty_driver, None)
    assert (cured.fault, cured.cure) == ("wrong", "subgroup_ops")
    assert (crashed.fault, crashed.cure, fine.fault) == ("the process crashed with status 3", None, "")
