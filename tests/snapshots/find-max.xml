<?xml version="1.0" encoding="UTF-8"?>
<testsuites tests="2" failures="0" errors="0" skipped="0">
  <testsuite name="trainmark (emulated)" timestamp="2026-12-25T17:47:16" time="10.100" tests="2" failures="0" errors="0" skipped="0">
    <properties>
      <property name="status" value="complete" />
      <property name="verdict" value="pass" />
      <property name="compute" value="EMULATED compute: no claim about GPUs or their links" />
      <property name="trainmark" value="0.1.0" />
      <property name="python" value="3.11.7" />
      <property name="numpy" value="2.4.6" />
    </properties>
    <testcase classname="trainmark.run" name="finished" />
    <testcase classname="trainmark.checks" name="max_accelerators">
      <system-out>4 or more</system-out>
    </testcase>
    <system-out>PASS  Feeds 4 accelerators or more
EMULATED compute: no claim about GPUs or their links
The verdict covers only the checks of io.
No more were tried than -n allows.
72 of the files were there before, and were kept.</system-out>
  </testsuite>
</testsuites>
