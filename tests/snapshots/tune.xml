<?xml version="1.0" encoding="UTF-8"?>
<testsuites tests="1" failures="0" errors="0" skipped="0">
  <testsuite name="trainmark (emulated)" timestamp="2026-12-25T17:50:33" time="19.364" tests="1" failures="0" errors="0" skipped="0">
    <properties>
      <property name="status" value="complete" />
      <property name="verdict" value="skipped" />
      <property name="compute" value="EMULATED compute: no claim about GPUs or their links" />
      <property name="trainmark" value="0.1.0" />
      <property name="python" value="3.11.7" />
      <property name="torch" value="2.13.0+cpu" />
    </properties>
    <testcase classname="trainmark.run" name="finished" />
    <system-out>DONE  No certain gain over the default
EMULATED compute: no claim about GPUs or their links
Emulated compute took 24.9 ms a step at 2 ranks, not 20 ms: the CPU could not write the gradients in time. Raise step_time.
The budget was too short to confirm bucket_size=8388608 compression=none accumulate=8. Raise budget.
Other work used up to 1.4 of 2 cores during tune, which may have spoiled the timings.</system-out>
  </testsuite>
</testsuites>
