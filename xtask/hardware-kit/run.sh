#!/bin/sh
# Tests hostpin on this machine's accelerator, and writes a report to attach to an issue.
# It needs no network and no root, installs nothing, and goes on after a step that fails.
set -u

# The most telling come first. Each is a function below, with `step_` before its name.
all_steps='doctor roundtrip pytorch probe contract plan bench replay bench_large'

refuse() {
    echo "error: $1" >&2
    exit 2
}

kit=$(CDPATH='' cd -- "$(dirname -- "$0")" && pwd) || exit 2
# Each line of the list is a driver, the variable that names its library, and its simulator.
simulators=$(cut -d ' ' -f 1 "$kit/simulators/list" | uniq | paste -s -d ' ' -)

usage() {
    cat <<END
usage: run.sh [--driver NAME[:DEVICE]] [--simulator NAME] [--steps STEP,...]
              [--time-limit SECONDS] [--quick] [--output FILE]

  --driver      The device to test. By default, the one that hostpin chooses
  --simulator   Use a packed simulator in place of the vendor's library, to try the kit:
                $simulators
  --steps       The steps to run, in this order. By default all:
                $all_steps
  --time-limit  For the whole run. By default 470, so that it ends within 8 minutes
  --quick       Small sizes and one timed run: it shows that everything works, not how fast
  --output      Where the report goes. By default, hostpin-report.md

PYTHON names the interpreter that has PyTorch. By default it is python3.
END
}

hostpin=$kit/bin/hostpin
python=${PYTHON:-python3}
report=hostpin-report.md
steps=$all_steps
time_limit=470
quick=
choice=
while [ $# -gt 0 ]; do
    case $1 in
    --driver | --simulator | --output | --steps | --time-limit)
        [ $# -ge 2 ] || refuse "$1 needs a value"
        ;;
    esac
    case $1 in
    --driver) choice=$2 && shift ;;
    --output) report=$2 && shift ;;
    --steps) steps=$(printf '%s' "$2" | tr , ' ') && shift ;;
    --time-limit) time_limit=$2 && shift ;;
    --quick) quick=yes ;;
    --simulator)
        while read -r name variable file && [ "$name" != "$2" ]; do :; done <"$kit/simulators/list"
        [ -n "$name" ] || refuse "the simulators are $simulators"
        export "$variable=$kit/simulators/$file"
        choice=${choice:-$2} && shift
        ;;
    -h | --help) usage && exit 0 ;;
    *) usage >&2 && refuse "unknown argument $1" ;;
    esac
    shift
done
case $time_limit in
'' | 0* | *[!0-9]* | ??????????*) refuse "the time limit is a number of seconds, from 1" ;;
esac
case $steps in
*[!a-z_\ ]*) refuse "the steps are $all_steps" ;;
*[a-z]*) ;;
*) refuse "the steps are $all_steps" ;;
esac
steps_left=0
for name in $steps; do
    case " $all_steps " in
    *" $name "*) steps_left=$((steps_left + 1)) ;;
    *) refuse "there is no step $name; the steps are $all_steps" ;;
    esac
done
[ -z "$choice" ] || export HOSTPIN_DRIVER="$choice"
export HOSTPIN_DRIVER_PATH="${HOSTPIN_DRIVER_PATH:+$HOSTPIN_DRIVER_PATH:}$kit/plugins"

now() { date +%s; }
run_ends=$(($(now) + time_limit))
version=$("$hostpin" --version) || refuse "$hostpin does not run on this machine"
true >"$report" || refuse "cannot write $report"
scratch=$(mktemp -d) || exit 2
trap 'rm -rf "$scratch"' EXIT
: >"$scratch/summary"
: >"$scratch/details"
failures=0
running=
interrupted=
# The command that is running is stopped, and no other starts, so its output is still reported.
trap 'interrupted=yes; [ -z "$running" ] || kill "$running" 2>/dev/null' HUP INT TERM

# The status of a command that was stopped, or that there was no time for. It is `timeout`'s own.
stopped=124

# Gives the next step half of the time that is left, so that a hang cannot cost all the later ones.
share_time() {
    left=$((run_ends - $(now)))
    [ "$steps_left" -le 1 ] || left=$(((left + 1) / 2))
    step_ends=$(($(now) + left))
}

has_time() {
    [ -z "$interrupted" ] && [ "$(now)" -lt "$step_ends" ]
}

# Runs a command until the step's time is up. Its children are stopped with it.
limited() {
    seconds=$((step_ends - $(now)))
    [ -z "$interrupted" ] && [ $seconds -gt 0 ] || return $stopped
    ! command -v timeout >/dev/null || set -- timeout -k 3 $seconds "$@"
    # Only a wait for a command in the background can be interrupted.
    "$@" </dev/null &
    running=$!
    wait $running
    code=$?
    [ -z "$interrupted" ] || wait $running
    running=
    [ $code -lt $stopped ] || has_time || return $stopped
    return $code
}

# The value of a key that holds a word or a number, from the JSON in a file.
value_of() {
    sed -n 's/.*"'"$1"'":"\{0,1\}\([A-Za-z0-9_]*\).*/\1/p' "$2"
}

# The whole report is written after each row, so one that is cut short keeps what it has.
conclude() {
    printf '%-34s %s\n' "$1" "$2" >&2
    printf '| %s | %s | %s |\n' "$1" "$2" "${3:-0}" >>"$scratch/summary"
    {
        printf '# hostpin hardware report\n\n%s\n\n' "$subject"
        printf '%s, %s, %s\n\n' "$version" "$(uname -srm)" "$(date -u +%Y-%m-%d)"
        [ -z "$quick" ] || printf 'This was a quick run, with sizes too small to show speed.\n\n'
        printf '| Step | Result | Seconds |\n|---|---|---|\n'
        cat "$scratch/summary" "$scratch/details"
    } >"$report"
}

# row TITLE text|markdown COMMAND...
row() {
    title=$1 format=$2 began=$(now)
    shift 2
    if ! has_time; then
        failures=$((failures + 1))
        conclude "$title" "**NOT RUN**: no time was left"
        return
    fi
    "$@" >"$scratch/out" 2>"$scratch/err"
    status=$?
    {
        printf '\n## %s\n\n' "$title"
        if [ "$format" = markdown ]; then
            sed 's/^#/##/' "$scratch/out" && echo
        else
            sed 's/^/    /' "$scratch/out"
        fi
        sed 's/^/    /' "$scratch/err"
    } >>"$scratch/details"
    if [ $status -eq 0 ] && grep -q '\*\*differs\*\*' "$scratch/out"; then
        result="passed, but **differs** from the simulator"
    elif [ $status -eq 0 ]; then
        result=passed
    elif [ $status -eq 1 ] && grep -q '^error: .* lacks the capability' "$scratch/err"; then
        result=unsupported
    else
        failures=$((failures + 1))
        result="**FAILED** with status $status"
        [ $status -ne $stopped ] || result="**STOPPED** before its end"
    fi
    conclude "$title" "$result" $(($(now) - began))
}

# in_parts 'PART...' COMMAND...
# A command that reports only at its end is run once for each part, so a kill loses only one.
in_parts() {
    parts=$1 worst=0
    shift
    for part in $parts; do
        limited "$@" "$part" || worst=$?
        echo
        if [ $worst -eq $stopped ]; then
            echo "Stopped in $part." >&2
            break
        fi
    done
    return $worst
}

step_doctor() {
    row Doctor text limited "$hostpin" doctor
}

step_roundtrip() {
    # Managed memory is outside the budget, and much of it can hang a GPU, so it stays small.
    if [ -n "$quick" ]; then large=2MiB small=1MiB; else large=1GiB small=16MiB; fi
    set -- text limited "$hostpin" roundtrip --size
    row "Round trip, pinned" "$@" $large --pin require
    row "Round trip, pageable" "$@" $large --pin never
    row "Round trip, host-mapped" "$@" $large --memory host-mapped
    row "Round trip, managed" "$@" $small --memory managed
}

step_pytorch() {
    # Importing PyTorch takes seconds, so it is only looked for.
    if ! "$python" -c 'import importlib.util, sys
sys.exit(sys.version_info < (3, 11) or not importlib.util.find_spec("torch"))' 2>/dev/null; then
        conclude PyTorch "skipped: PYTHON is not Python 3.11 or later with PyTorch"
        return
    fi
    "$python" -m zipfile -e "$kit"/hostpin-*.whl "$scratch/wheel"
    row PyTorch markdown limited env PYTHONPATH="$scratch/wheel${PYTHONPATH:+:$PYTHONPATH}" \
        PYTHONUNBUFFERED=1 "$python" "$kit/torch_check.py" ${quick:+--size 2MiB}
}

step_probe() {
    set -- "$kit/bin/hostpin-probe" --driver "$driver"
    if "$@" --version >/dev/null 2>&1; then
        row "Vendor behaviour" markdown limited "$@" --device "$device" \
            --simulators "$kit/simulators" --time-limit 20
    else
        conclude "Vendor behaviour" "skipped: the probe does not know this driver"
    fi
}

step_contract() {
    row Contract text in_parts "$(cat "$kit/contract-groups")" \
        "$hostpin" check --time-limit 30 ${quick:+--programs 14} --filter
}

step_plan() {
    "$hostpin" plan "$kit/graph.json" --json >"$scratch/plan" 2>/dev/null
    peak=$(value_of peak_bytes "$scratch/plan")
    row "Offload plan" text limited "$hostpin" plan "$kit/graph.json" --run \
        --budget $((${peak:-0} * 9 / 10))
}

step_bench() {
    if [ -n "$quick" ]; then set -- --size 1MiB --repeats 1; else set -- --repeats 5; fi
    row Benchmarks text in_parts 'bandwidth pin stall batch staging caches regions unified' \
        "$hostpin" bench "$@"
}

step_replay() {
    row Replay text limited "$hostpin" replay "$kit/trace.csv"
}

step_bench_large() {
    [ -n "$quick" ] ||
        row "Benchmarks at 1 GiB" text in_parts 'pin bandwidth stall' "$hostpin" bench --size 1GiB
}

# Opening the device can hang too, and may take a quarter of the time.
step_ends=$(($(now) + (time_limit + 3) / 4))
limited "$hostpin" roundtrip --size 0 --json >"$scratch/chosen" 2>/dev/null
driver=$(value_of driver "$scratch/chosen")
device=$(value_of device "$scratch/chosen")
if [ -z "$driver" ]; then
    subject="**No device could be opened.**"
elif [ "$(value_of simulated "$scratch/chosen")" = true ]; then
    subject="**This ran on a simulator** of \`$driver\`, and says nothing about a device."
elif [ "$driver" = host ]; then
    subject="**No accelerator was used.** This ran on the \`host\` driver."
else
    subject="This ran on \`$driver:$device\`."
fi
echo "$subject" >&2

for name in $steps; do
    share_time
    "step_$name"
    steps_left=$((steps_left - 1))
done

echo "The report is in $report" >&2
[ $failures -eq 0 ]
