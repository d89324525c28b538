"""Selection, settings, the budget, the doctor and the planner."""

import json
import logging
import os

import pytest

import hostpin
from hostpin import Accelerator
from support import MIB, ROOT, Sim, isolated, run_python

GRAPH = ROOT / "crates/hostpin-plan/tests/data/mlp_step.json"
NO_CUDA = {"HOSTPIN_CUDA_LIBRARY": str(ROOT / "absent.so")}


@isolated("cuda", "supa")
def test_supa_is_chosen_before_cuda_and_a_name_before_either():
    assert str(Accelerator.auto()) == "supa:0"
    assert Accelerator.open("CUDA") == Accelerator.open("cuda:0") != Accelerator.auto()
    assert len({Accelerator.open("cuda"), Accelerator.open("cuda:0")}) == 1


@isolated(env=NO_CUDA)
def test_a_named_driver_never_falls_back():
    with pytest.raises(hostpin.UnavailableError, match=r"absent\.so"):
        Accelerator.open("cuda")
    with pytest.raises(hostpin.UnknownDriverError, match="tpu"):
        Accelerator.open("tpu")


@isolated("cuda", env={"HOSTPIN_SIM": "devices:2,device_memory:1GiB"})
def test_listing_devices_opens_none():
    cuda = next(driver for driver in hostpin.drivers() if driver.name == "cuda")
    assert [device.total_memory for device in cuda.devices()] == [1 << 30] * 2
    assert "batch-copies" in cuda.devices()[1].capabilities
    assert Sim("cuda").list("contexts") == []


@isolated()
def test_node_stats_lists_this_process_under_a_budget_that_is_a_share(tmp_path):
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/meminfo").write_text("MemTotal: 4096 kB\nMemAvailable: 4096 kB\n")
    hostpin.configure(sysroot=tmp_path, node_budget="25%")
    host = Accelerator.open("host")
    with host.region(MIB, tag="kv"):
        node = hostpin.node_stats()
        assert [(it["pid"], it["tags"]) for it in node["processes"]] == [(os.getpid(), {"kv": MIB})]
        assert node["pinned_bytes"] == node["limit_bytes"] == MIB
        with pytest.raises(hostpin.OverBudgetError, match=f"pid {os.getpid()}"):
            host.region(1, policy="require")


@isolated(env={"HOSTPIN_CONF": "threads:3,budget:1GiB"})
def test_configure_changes_only_what_it_names(tmp_path):
    odd = tmp_path / 'a, "b".csv'
    hostpin.configure("pin:require", huge_pages=False, budget=None, trace=odd)
    config = hostpin.config()
    assert (config["threads"], config["pin"], config["budget"]) == (3, "require", None)
    assert (config["huge_pages"], config["trace"]) == (False, str(odd))
    for bad in {"bugdet": 1}, {"budget": "1,pin:never"}:
        with pytest.raises(hostpin.InvalidSettingError):
            hostpin.configure(threads=5, **bad)
    assert hostpin.config() == config


@isolated()
def test_the_budget_binds_and_the_statistics_say_so():
    logging.disable()
    hostpin.configure(budget="2MiB")
    gpu = Accelerator.auto()
    within, beyond = gpu.alloc("1.5MiB", tag="weights"), gpu.alloc("1MiB")
    assert (gpu.pin_limit(), within.state, beyond.reason) == (2 * MIB, "locked", "budget")
    with pytest.raises(hostpin.OverBudgetError, match="weights"):
        gpu.alloc("1MiB", policy="require")
    del beyond
    assert hostpin.stats()["pageable"]["budget"]["bytes"] == {"current": 0, "peak": MIB}
    hostpin.reset_peaks()
    assert hostpin.stats()["pageable"]["budget"]["bytes"]["peak"] == 0


@isolated(env=NO_CUDA | {"HOSTPIN_CONF": "budget:4MiB"})
def test_the_doctor_says_what_is_unmet():
    assert hostpin.doctor(need="1MiB", require="host").is_satisfied
    report = hostpin.doctor(need="1GiB", ranks=2, require="cuda")
    assert (report.selected, report.budget_bytes, len(report.unmet)) == ("host", 4 * MIB, 2)
    assert not report.is_satisfied
    assert {"cuda": False, "host": True}.items() <= {
        it["name"]: it["available"] for it in report.to_dict()["drivers"]
    }.items()
    assert "host:0" in str(report)


def test_a_plan_is_the_commands_from_a_path_a_dictionary_or_bytes():
    with pytest.raises(hostpin.PlanBudgetError) as raised:
        hostpin.plan(GRAPH, budget=1)
    budget = raised.value.lowest
    done = run_python("-m", "hostpin", "plan", GRAPH, "--reuse", "--budget", budget, "--json")
    expected = json.loads(done.stdout)
    assert expected["offloads"]
    for graph in (
        GRAPH,
        str(GRAPH),
        json.loads(GRAPH.read_text()),
        GRAPH.read_text().encode("utf-16"),
    ):
        plan = hostpin.plan(graph, reuse=True, budget=budget)
        assert (plan.peak_bytes, plan.timeline) == (expected["peak_bytes"], expected["timeline"])
        assert (plan.order, plan.offloads) == (expected["order"], expected["offloads"])
    assert json.loads(plan.to_json())["reuse"] == [list(pair) for pair in plan.reuse]
    assert "<svg" in plan.svg()
    assert "offload" in plan.summary()


def test_a_bad_graph_is_refused_with_its_place(tmp_path):
    graph = json.loads(GRAPH.read_text())
    graph["nodes"][0]["reads"] = ["nowhere"]
    with pytest.raises(hostpin.InvalidInputError, match=r"nodes\[0\].*nowhere"):
        hostpin.plan(graph)
    with pytest.raises(hostpin.InvalidInputError, match="absent"):
        hostpin.plan(tmp_path / "absent.json")
    with pytest.raises(hostpin.InvalidInputError, match="bandwidth"):
        hostpin.plan(GRAPH, bandwidth=0)
