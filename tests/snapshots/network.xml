<?xml version="1.0" encoding="UTF-8"?>
<testsuites tests="2" failures="0" errors="0" skipped="0">
  <testsuite name="trainmark (cpu)" timestamp="2026-12-25T17:47:34" time="5.483" tests="2" failures="0" errors="0" skipped="0">
    <properties>
      <property name="status" value="complete" />
      <property name="verdict" value="pass" />
      <property name="compute" value="Between CPUs: no claim about GPUs or their links" />
      <property name="trainmark" value="0.1.0" />
      <property name="python" value="3.11.7" />
      <property name="torch" value="2.13.0+cpu" />
    </properties>
    <testcase classname="trainmark.run" name="finished" />
    <testcase classname="trainmark.checks" name="collectives_correct">
      <system-out />
    </testcase>
    <system-out>PASS  Collectives correct
Between CPUs: no claim about GPUs or their links
The verdict covers only the checks of collectives and links.
No metric had a target.
Between the CPUs of one host, links times memory and the scheduler; none is called slow.
Other work used up to 1.5 of 2 cores during collectives, links, which may have spoiled the timings.</system-out>
  </testsuite>
</testsuites>
