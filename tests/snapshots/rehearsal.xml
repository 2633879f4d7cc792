<?xml version="1.0" encoding="UTF-8"?>
<testsuites tests="2" failures="0" errors="0" skipped="0">
  <testsuite name="trainmark (emulated)" timestamp="2026-12-25T17:47:47" time="12.724" tests="2" failures="0" errors="0" skipped="0">
    <properties>
      <property name="status" value="complete" />
      <property name="verdict" value="pass" />
      <property name="compute" value="EMULATED compute: no claim about GPUs or their links" />
      <property name="trainmark" value="0.1.0" />
      <property name="python" value="3.11.7" />
      <property name="torch" value="2.13.0+cpu" />
    </properties>
    <testcase classname="trainmark.run" name="finished" />
    <testcase classname="trainmark.checks" name="resumed_in_place">
      <system-out>after 2 restarts</system-out>
    </testcase>
    <system-out>PASS  Resumed in place
EMULATED compute: no claim about GPUs or their links
The verdict covers only the checks of rehearsal.
No metric had a target.
The biggest loss, 20.4% of the time, is waiting for other ranks' gradients. Look for a slow rank, or run trainmark tune.
With no workload, the data is a few small files, which say nothing about the storage.
Other work used up to 1.0 of 2 cores during rehearsal, which may have spoiled the timings.</system-out>
  </testsuite>
</testsuites>
