//! The keys of each JSON report, with their types.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;

use anyhow::Result;
use hostpin_testkit::CommandExt;
use serde_json::Value;
use xshell::Shell;

use super::Products;
use super::command::json;
use super::records::Facts;

/// Between them, they reach each report's optional parts, within 8 MiB of locked memory.
const RUNS: [&str; 8] = [
    "roundtrip --size 64KiB",
    "doctor --need 64KiB --require host",
    "ps",
    "check --filter driver::loads",
    "replay trace-1.csv",
    "plan graph-1.json --reuse --budget 200KiB --run",
    "bench pin staging --size 256KiB --repeats 1",
    "completions bash",
];

/// Each key's path, and the types other than null that it was seen with.
type Keys = BTreeMap<String, BTreeSet<&'static str>>;

pub fn facts(sh: &Shell, products: &Products, recorded: &Facts) -> Result<Facts> {
    let hostpin = products.command(sh)?;
    let mut keys = Keys::new();
    for run in RUNS {
        let name = run.split(' ').next().unwrap_or_default();
        walk(name, &json(hostpin, &format!("{run} --json"))?, &mut keys);
    }
    let mut failing = Command::new(hostpin);
    failing.args(["replay", "absent.csv", "--json"]);
    let failure = serde_json::from_slice(&failing.clean_env().output()?.stdout)?;
    walk("failure", &failure, &mut keys);
    walk("stats", &json(products.reader(sh)?, "stats")?, &mut keys);

    let line = |(path, types): (String, BTreeSet<_>)| {
        let head = format!("{path}: ");
        let old = recorded.iter().find(|it| it.starts_with(&head));
        // Whether a value is null depends on the machine, so null agrees with every type.
        match old {
            Some(old) if types.is_empty() || old.ends_with(": null") => old.clone(),
            _ if types.is_empty() => head + "null",
            _ => head + &Vec::from_iter(types).join(" or "),
        }
    };
    Ok(keys.into_iter().map(line).collect())
}

fn walk(path: &str, value: &Value, keys: &mut Keys) {
    let kind = match value {
        Value::Null => None,
        Value::Bool(_) => Some("boolean"),
        Value::Number(_) => Some("number"),
        Value::String(_) => Some("string"),
        // Who else is on the node depends on the moment. The tests of `ps` hold those keys.
        Value::Array(_) if path.ends_with(".processes") => Some("array"),
        Value::Array(items) => {
            // So does whether a list of plain values is empty.
            for item in items.iter().filter(|it| it.is_object()) {
                walk(&format!("{path}[]"), item, keys);
            }
            Some("array")
        }
        Value::Object(members) => {
            for (key, member) in members {
                walk(&format!("{path}.{key}"), member, keys);
            }
            Some("object")
        }
    };
    keys.entry(path.to_owned()).or_default().extend(kind);
}
