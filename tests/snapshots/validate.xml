<?xml version="1.0" encoding="UTF-8"?>
<testsuites tests="7" failures="2" errors="0" skipped="0">
  <testsuite name="trainmark (emulated)" timestamp="2026-12-25T08:57:55" time="57.425" tests="7" failures="2" errors="0" skipped="0">
    <properties>
      <property name="status" value="complete" />
      <property name="verdict" value="fail" />
      <property name="compute" value="EMULATED compute: no claim about GPUs or their links" />
      <property name="trainmark" value="0.1.0" />
      <property name="python" value="3.11.7" />
      <property name="torch" value="2.13.0+cpu" />
    </properties>
    <testcase classname="trainmark.run" name="finished" />
    <testcase classname="trainmark.checks" name="scaling_efficiency">
      <failure type="fail" message="fail: 82.5% (95% interval 81.6% to 83.3%) at 8 ranks; target &gt; 85%">Communication takes 14.6% of a step.
Set step_time to your real job's; or compute more between syncs (accumulate=5).</failure>
    </testcase>
    <testcase classname="trainmark.checks" name="communication_overhead">
      <failure type="fail" message="fail: 14.6% (95% interval 13.9% to 15.3%) at 8 ranks; target &lt; 5%">A step waits 35.1 ms for communication; alone, its 8 MiB of gradients take 65.9 ms. On one host the CPU moves them, and 8 ranks share 2 cores.
Set step_time to your real job's; or compute more between syncs (accumulate=5).</failure>
    </testcase>
    <testcase classname="trainmark.checks" name="memory_imbalance">
      <system-out>0.6% at 8 ranks; target &lt; 10%</system-out>
    </testcase>
    <testcase classname="trainmark.checks" name="recovery_time">
      <system-out>912 ms at 8 ranks, losing ranks 2 and 5; target &lt; 30 s</system-out>
    </testcase>
    <testcase classname="trainmark.checks" name="gradients_correct">
      <system-out>at 2, 4, 8 ranks</system-out>
    </testcase>
    <testcase classname="trainmark.checks" name="recovered_state">
      <system-out>bit-identical to an undisturbed run</system-out>
    </testcase>
    <system-out>FAIL  Score 67.0 of 100
EMULATED compute: no claim about GPUs or their links</system-out>
  </testsuite>
</testsuites>
