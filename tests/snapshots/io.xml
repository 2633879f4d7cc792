<?xml version="1.0" encoding="UTF-8"?>
<testsuites tests="3" failures="0" errors="0" skipped="0">
  <testsuite name="trainmark (emulated)" timestamp="2026-12-25T17:46:49" time="7.191" tests="3" failures="0" errors="0" skipped="0">
    <properties>
      <property name="status" value="complete" />
      <property name="verdict" value="pass" />
      <property name="compute" value="EMULATED compute: no claim about GPUs or their links" />
      <property name="trainmark" value="0.1.0" />
      <property name="python" value="3.11.7" />
      <property name="numpy" value="2.4.6" />
    </properties>
    <testcase classname="trainmark.run" name="finished" />
    <testcase classname="trainmark.checks" name="accelerator_utilization">
      <system-out>98.8% over 3 epochs; target &gt;= 90%</system-out>
    </testcase>
    <testcase classname="trainmark.checks" name="eval_accelerator_utilization">
      <system-out>96.1% over 3 epochs; target &gt;= 90%</system-out>
    </testcase>
    <system-out>PASS  Utilization 98.8% (needs 90%); Evaluation 96.1% (needs 90%)
EMULATED compute: no claim about GPUs or their links
The verdict covers only the checks of io.
checkpoint.fsync is false, so the rate of saving may be that of the page cache.
Most of the data came from memory in 3 of 3 epochs, which then did not measure the storage; reader.cache=drop evicts it first.</system-out>
  </testsuite>
</testsuites>
