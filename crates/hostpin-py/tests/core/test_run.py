"""`hostpin run`, with empty packages in the frameworks' places."""

import json
import os
import pty
import signal
import subprocess
import sys
import textwrap

import pytest

from support import MIB, clean_environment, run_python, wait_until

RUN = ["-P", "-m", "hostpin", "run"]
both_ways = pytest.mark.parametrize("flags", [[], ["--summary"]], ids=["plain", "summary"])


def run(script, *flags, **env):
    return run_python(*RUN, *flags, "--", sys.executable, "-c", textwrap.dedent(script), env=env)


def start(script, *flags, **options):
    """Gives the command once its script has printed a line."""
    command = [sys.executable, *RUN, *flags, sys.executable, "-uc", textwrap.dedent(script)]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    job = subprocess.Popen(command, env=clean_environment(), text=True, **pipes | options)
    return job, job.stdout.readline().strip()


def with_modules(folder, **sources):
    for name, source in sources.items():
        (folder / f"{name}.py").write_text(source)
    return {"PYTHONPATH": f"{folder}:{clean_environment()['PYTHONPATH']}"}


def test_a_process_that_imports_no_framework_imports_one_module_more():
    script = "import sys; print(*sys.modules)"
    added = set(run(script).stdout.split()) - set(run_python("-c", script).stdout.split())
    assert added == {"_hostpin_run"}


def test_the_users_sitecustomize_runs_and_the_path_is_as_it_was(tmp_path):
    env = with_modules(tmp_path, sitecustomize="print('mine')\nmark = 7")
    script = "import sys, sitecustomize; print(sitecustomize.mark, sys.path)"
    done = run(script, **env)
    # The first line is from the Python that runs the command itself.
    assert (done.stdout, done.stderr) == ("mine\n" + run_python("-c", script, env=env).stdout, "")


def test_a_python_without_the_package_is_left_alone(tmp_path):
    (tmp_path / "torch.py").write_text("")
    script = "import sys, torch; print([it for it in sys.modules if 'hostpin' in it])"
    done = run_python(*RUN, "env", "-u", "PYTHONPATH", sys.executable, "-c", script, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[]\n", "")


@pytest.mark.parametrize(
    ("theirs", "expected"),
    [
        ("", {"node_budget_share": "75%", "share_on_fork": True}),
        ("share_on_fork:off", {"share_on_fork": False}),
        ("node_budget:none", {"node_budget": None, "node_budget_share": None}),
        ("node_budget:1MiB", {"node_budget": MIB, "node_budget_share": None}),
        ('"threads:3,pin:never"', {"threads": 3, "pin": "never", "node_budget_share": "75%"}),
    ],
)
def test_the_users_settings_win_over_the_defaults(theirs, expected):
    done = run("import hostpin, json; print(json.dumps(hostpin.config()))", HOSTPIN_CONF=theirs)
    config = json.loads(done.stdout)
    assert {key: config.get(key) for key in expected} == expected


def test_a_bad_setting_or_program_stops_it_before_it_starts(tmp_path):
    done = run("print('ran')", HOSTPIN_CONF="bugdet:1")
    assert (done.returncode, done.stdout, "bugdet" in done.stderr) == (2, "", True)
    for flags in [], ["--summary"]:
        for program, status in ((tmp_path / "absent", 127), (tmp_path, 126)):
            done = run_python(*RUN, *flags, "--", program)
            assert (done.returncode, str(program) in done.stderr) == (status, True)


@both_ways
def test_arguments_and_the_exit_status_pass_through(flags):
    script = "import sys; print(sys.argv[1:]); sys.exit(42)"
    done = run_python(*RUN, *flags, sys.executable, "-c", script, "--json", "--", "-v", "a b")
    assert (done.returncode, done.stdout) == (42, "['--json', '--', '-v', 'a b']\n")


@both_ways
def test_the_command_starts_with_the_signals_that_it_would_have_had(flags):
    command = ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]
    alone = subprocess.check_output(command, text=True)
    assert run_python(*RUN, *flags, *command).stdout == alone


@both_ways
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_reaches_the_command(flags, number):
    script = f"""
        import signal, sys, time
        signal.signal({number}, lambda *_: sys.exit(7))
        print()
        for _ in range(3000):
            time.sleep(0.01)
    """
    job, _ = start(script, *flags)
    job.send_signal(number)
    assert job.wait(timeout=30) == 7


@both_ways
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_that_ends_the_command_is_the_status(flags, number):
    job, _ = start("import time; print(); time.sleep(600)", *flags)
    job.send_signal(number)
    # The pipes close only when the command has ended too.
    job.communicate(timeout=30)
    assert job.returncode == -number


def test_ctrl_c_reaches_the_command_once():
    script = """
        import os, signal
        both = {signal.SIGINT, signal.SIGTERM}
        signal.pthread_sigmask(signal.SIG_BLOCK, both)
        print()
        while (got := signal.sigwaitinfo(both)).si_signo == signal.SIGINT:
            print(got.si_pid)
    """
    keyboard, terminal = pty.openpty()

    def take_the_terminal():
        os.close(os.open(os.ttyname(terminal), os.O_RDWR))

    job, _ = start(script, "--summary", start_new_session=True, preexec_fn=take_the_terminal)
    # While it is stopped, it cannot send a second signal that would merge with the first.
    job.send_signal(signal.SIGSTOP)
    os.waitpid(job.pid, os.WUNTRACED)
    os.write(keyboard, b"\x03")
    assert job.stdout.readline() == "0\n"
    job.send_signal(signal.SIGCONT)
    job.terminate()
    assert job.communicate(timeout=30)[0] == ""


def test_an_adapter_that_cannot_be_installed_is_one_warning(tmp_path):
    script = """
        import importlib.util, subprocess, sys
        assert importlib.util.find_spec("deepspeed").loader.get_source("deepspeed") == "mark = 7"
        assert "hostpin" not in sys.modules
        import deepspeed
        subprocess.run([sys.executable, "-c", "import deepspeed"], check=True)
        print(deepspeed.mark, type(deepspeed.__loader__).__name__)
    """
    done = run(script, **with_modules(tmp_path, deepspeed="mark = 7"))
    assert done.stdout == "7 SourceFileLoader\n", done.stderr
    (warning,) = done.stderr.splitlines()
    assert "cannot serve DeepSpeed" in warning and "deepspeed.accelerator" in warning


def test_a_forked_child_that_cannot_use_hostpin_can_still_import_a_framework(tmp_path):
    script = """
        import hostpin, support
        hostpin.Accelerator.auto()
        print(support.in_forked_child(lambda: __import__("deepspeed")))
    """
    done = run(script, **with_modules(tmp_path, deepspeed=""))
    assert (done.stdout, "cannot serve DeepSpeed" in done.stderr) == ("0\n", True)


def test_it_is_an_error_under_require(tmp_path):
    env = with_modules(tmp_path, deepspeed="") | {"HOSTPIN_CONF": "pin:require"}
    done = run("try: import deepspeed\nexcept ImportError: pass", **env)
    assert done.returncode == 1
    assert "UnavailableError: hostpin cannot serve DeepSpeed" in done.stderr


@pytest.mark.parametrize(("policy", "status"), [("prefer", 0), ("require", 1)])
def test_a_package_that_cannot_be_loaded_is_said_once(tmp_path, policy, status):
    env = with_modules(tmp_path, torch="", deepspeed="import torch")
    script = "import sys; sys.modules['hostpin._native'] = None; import deepspeed"
    done = run(script, **env, HOSTPIN_CONF=f"pin:{policy}")
    assert (done.returncode, done.stderr.count("hostpin cannot be used in")) == (status, 1)


def test_only_its_user_can_read_the_reports_for_the_summary():
    script = "import os; print(oct(os.stat(os.environ['_HOSTPIN_SUMMARY']).st_mode & 0o777))"
    assert run(script, "--summary").stdout == "0o700\n"


def test_the_summary_has_each_peak_and_what_fell_back():
    script = """
        import hostpin, os
        gpu = hostpin.Accelerator.auto()
        gpu.alloc("1MiB", tag="brief")
        gpu.alloc("3MiB", tag="too-large")
        print(os.getpid())
    """
    done = run(script, "--summary", HOSTPIN_CONF="budget:2MiB")
    warning, summary = done.stderr.split("hostpin: the peaks of each process\n")
    assert summary.startswith(f"{done.stdout.strip()}  {sys.executable} -c")
    assert "  by tag    too-large 3.0 MiB, brief 1.0 MiB\n  pageable  budget 3.0 MiB\n" in summary
    assert "cannot pin 3.0 MiB" in warning and summary.endswith(f"  warning   {warning}")


def test_the_summary_has_a_process_that_was_killed_and_no_stranger():
    import hostpin

    stranger = hostpin.Accelerator.open("host").region("1MiB", tag="stranger")
    script = """
        import hostpin, os
        kept = hostpin.Accelerator.auto().region("1MiB", tag="kept")
        print(os.getpid())
        input()
    """
    job, pid = start(script, "--summary")

    def sleeps():
        with open(f"/proc/{job.pid}/status") as status:
            return int(status.read().split("\nvoluntary_ctxt_switches:")[1].split()[0])

    before = sleeps()
    wait_until(lambda: sleeps() >= before + 3)
    os.kill(int(pid), signal.SIGKILL)
    _, summary = job.communicate(timeout=30)
    stranger.close()
    assert job.returncode == -signal.SIGKILL
    assert "kept 1.0 MiB" in summary and "stranger" not in summary
