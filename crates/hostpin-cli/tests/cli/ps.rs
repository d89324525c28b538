//! `hostpin ps`, on a ledger of the test's own.

use std::fs;
use std::path::Path;
use std::process::Command;

use hostpin::{Accelerator, Backing, PinOptions, Policy, Tag};
use hostpin_testkit::isolated;
use serde_json::json;

use crate::{hostpin, report, stderr};

const AWKWARD: &str = "a\"b\\c\nd\x1b[2J";

fn ps(root: &Path, arguments: &[&str]) -> Command {
    let mut command = hostpin(&["ps"]);
    let settings = format!("sysroot:\"{}\",node_budget:1GiB", root.display());
    command.args(arguments).env("HOSTPIN_CONF", settings);
    command
}

fn text(mut command: Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", stderr(&output));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn a_process_is_shown_in_all_three_forms_and_its_tag_stays_text() {
    isolated(|| {
        let (root, pid) = (tempfile::tempdir().unwrap(), std::process::id());
        let root = root.path();
        let mut config = hostpin::config().unwrap();
        config.sysroot = Some(root.into());
        hostpin::configure(config).unwrap();
        let host = Accelerator::open("host").unwrap();
        let pinned = PinOptions::default().tag(Tag::new(AWKWARD).unwrap());
        let pageable = PinOptions::default().policy(Policy::Never);
        let _held = [(64 << 10, pinned), (128 << 10, pageable)]
            .map(|(len, options)| host.region(Backing::Anonymous(len), &options).unwrap());

        let (node, _) = report(&mut ps(root, &[]), 0);
        let process = &node["processes"][0];
        assert_eq!(
            (&process["pid"], &process["pinned_bytes"]),
            (&json!(pid), &json!(64 << 10))
        );
        assert_eq!(
            process["tags"],
            json!({AWKWARD: 64 << 10, "untagged": 128 << 10})
        );
        assert_eq!(
            (&node["pageable_bytes"], &node["limit_bytes"]),
            (&json!(128 << 10), &json!(1 << 30))
        );

        let table = text(ps(root, &[]));
        let row = Vec::from_iter(table.lines().nth(1).unwrap().split_whitespace()).join(" ");
        let start = format!(
            r#"{pid} host 64.0 KiB 128.0 KiB untagged 128.0 KiB, a"b\c\nd\u{{1b}}[2J 64.0 KiB /"#
        );
        assert!(row.starts_with(&start), "{table}");
        assert!(
            table.ends_with("Limit: 1.0 GiB (the node_budget setting)\n"),
            "{table}"
        );

        let metrics = text(ps(root, &["--prometheus"]));
        let labels = format!(r#"pid="{pid}",slot="0",tag="a\"b\\c\nd{}""#, "\x1b[2J");
        for line in [
            format!("hostpin_process_tag_bytes{{{labels}}} 65536"),
            "hostpin_node_pinned_bytes 65536".into(),
            "hostpin_ledger_up 1".into(),
        ] {
            assert!(
                metrics.lines().any(|it| it == line),
                "no {line} in\n{metrics}"
            );
        }
    });
}

#[test]
fn it_creates_nothing_and_reports_a_ledger_that_it_cannot_read() {
    let root = tempfile::tempdir().unwrap();
    let (node, warnings) = report(&mut ps(root.path(), &[]), 0);
    assert_eq!((&node["processes"], warnings.as_str()), (&json!([]), ""));
    assert_eq!(fs::read_dir(root.path()).unwrap().count(), 0);
    report(&mut ps(root.path(), &["--prometheus"]), 2);

    let shm = root.path().join("dev/shm");
    fs::create_dir_all(&shm).unwrap();
    fs::write(
        shm.join(format!("hostpin-{}", rustix::process::geteuid().as_raw())),
        "",
    )
    .unwrap();
    let (node, warnings) = report(&mut ps(root.path(), &[]), 0);
    assert!(node["ledger_problem"].is_string() && warnings.lines().count() == 1);
    assert!(text(ps(root.path(), &["--prometheus"])).contains("\nhostpin_ledger_up 0\n"));
}
