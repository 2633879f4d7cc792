"""What `compare` prints, and in which order."""

import re

import reports
from saved_runs import figure, save


def compared(cli_here, before, after):
    done = cli_here("compare", save("a", metrics=before), save("b", metrics=after))
    return done.code, [" ".join(line.split()) for line in done.out.splitlines()]


def step_time(ranks, value, margin=0.001):
    return figure("scaling", "step_time", value, margin, ranks=ranks)


def test_the_verdict_and_what_regressed_come_first_and_counters_last(cli_here):
    def run(step_s, busy, used):
        counters = [figure("hosts", "host_cpu_busy", busy, unit="fraction", host="a")]
        counters.append(figure("hosts", "host_memory_used", used, unit="bytes", host="a"))
        return [*counters, step_time(1, 1.0), step_time(2, step_s)]

    code, lines = compared(cli_here, run(1.0, 0.1, 1e9), run(1.5, 0.9, 1.01e9))
    assert code == 1 and lines[0].startswith("REGRESSION") and lines[-1] == lines[0]
    order = ["Regressed", "ranks=2 1 s 1.5 s +50.0%", "Also judged", "ranks=1", "not judged", "host_cpu_busy"]
    assert sorted(order, key="\n".join(lines).index) == order
    assert not any("host_memory_used" in line for line in lines)  # it moved by less than the threshold


def test_an_interval_that_holds_any_change_is_not_spelled_out(cli_here):
    overhead = [figure("gradient-sync", "communication_overhead", 0.1, 3.0, unit="fraction", ranks=2)]
    _, lines = compared(cli_here, [*overhead, step_time(1, 1.0, 0.05)], [*overhead, step_time(1, 9.0, 0.9)])
    assert any(line.endswith("+0.0 pt too noisy unsure") for line in lines)
    assert any(re.search(r"\+800.0% at least \+\d+\.\d% WORSE", line) for line in lines)


def test_a_new_slow_host_is_named_in_the_first_line_and_links_by_their_hosts(cli_here):
    def saved(name, result):
        hosts = [each.name for each in result.system.hosts]
        links = [
            each.model_copy(
                update={
                    "labels": each.labels | {f"{end}_host": hosts[each.labels[end]] for end in each.labels}
                }
            )
            for each in result.select("link_bandwidth")
        ]
        return save(name, **dict(result) | {"metrics": links})

    slow = reports.slow_host("abcd")
    healthy = reports.slow_host("abcd", slow_rate=12e9).model_copy(update={"findings": [], "checks": []})
    done = cli_here("compare", saved("a", healthy), saved("b", slow))
    assert done.code == 1 and done.out.startswith("REGRESSION  Host d is slower than in the baseline\n")
    assert re.search("a -> d +12 GB/s +20 MB/s", done.out)
