<testsuites>
  <testsuite name="gemmlab" tests="1" failures="0" errors="1">
    <testcase classname="gemmlab" name="exit status">
      <error message="exit 2. nowhere is not a run folder: it has no run.json" />
      <system-out>exit 2. nowhere is not a run folder: it has no run.json </system-out>
    </testcase>
  </testsuite>
</testsuites>
