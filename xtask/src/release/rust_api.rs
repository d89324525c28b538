//! The public API of each published crate, an item on each line.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result};
use public_api::PublicItem;
use public_api::tokens::Token;
use serde_json::Value;
use xshell::Shell;

use super::records::Facts;
use super::{oldest, published};

pub fn facts(sh: &Shell) -> Result<Vec<(String, Facts)>> {
    let folder = oldest::document(sh)?;
    let mut records = Vec::new();
    for name in published(sh)? {
        let json = folder.join(name.replace('-', "_")).with_extension("json");
        let mut facts = items(&json).with_context(|| format!("cannot read {}", json.display()))?;
        facts.extend(closed_lists(&serde_json::from_str(&sh.read_file(json)?)?));
        records.push((format!("rust/{name}"), facts));
    }
    // A crate that is no longer published has lost its whole API.
    for file in sh.read_dir("records/rust").unwrap_or_default() {
        let name = format!("rust/{}", file.file_stem().unwrap_or_default().display());
        if records.iter().all(|(known, _)| *known != name) {
            records.push((name, Facts::new()));
        }
    }
    Ok(records)
}

/// Gives each fact the spelling that it was `recorded` in, where no program can tell the two apart.
pub fn spelled_as(recorded: &Facts, now: Facts, record: &str) -> Facts {
    let essence = |fact: &str| {
        // Private fields may have names or not.
        let tuple = fact
            .strip_suffix("(_)")
            .filter(|_| fact.starts_with("pub struct"));
        match tuple.unwrap_or(fact) {
            fact if record == "rust/hostpin" => fact.to_owned(),
            fact => without_modules(fact),
        }
    };
    let known: HashMap<_, _> = recorded.iter().map(|it| (essence(it), it)).collect();
    // A closed list begins with its item's name. One that no other fact names is of a hidden item.
    let is_hidden = |fact: &str| {
        let list = (fact.split_once(" has only {")).or(fact.split_once(" requires only {"));
        list.is_some_and(|(name, _)| !now.iter().any(|it| it.contains(&format!("::{name}"))))
    };
    let respell = |fact: &String| match known.get(&essence(fact)) {
        Some(&spelling) => Some(spelling.clone()),
        None => (!is_hidden(fact)).then(|| fact.clone()),
    };
    now.iter().filter_map(respell).collect()
}

/// In other crates, rustdoc names `hostpin`'s types by the private modules that define them.
fn without_modules(fact: &str) -> String {
    let in_modules = |it: char| it.is_ascii_lowercase() || it == '_' || it == ':';
    let mut pieces = fact.split("hostpin::");
    let first = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(first, |line, rest| {
        line + "hostpin::" + rest.trim_start_matches(in_modules)
    })
}

fn items(json: &Path) -> Result<Facts> {
    let builder = public_api::Builder::from_rustdoc_json(json);
    let api = builder.omit_blanket_impls(true).build()?;
    // No program can rely on an unstable trait, or on a trait's absence.
    let unusable = [" !core::", "::Freeze for", "::StructuralPartialEq for"];
    let lines = api.items().map(without_parameter_names);
    Ok(lines
        .filter(|line| !unusable.iter().any(|it| line.contains(it)))
        .collect())
}

fn without_parameter_names(item: &PublicItem) -> String {
    let tokens: Vec<_> = item.tokens().collect();
    let (mut line, mut rest) = (String::new(), &tokens[..]);
    while let [first, others @ ..] = rest {
        rest = match (first, others) {
            (Token::Identifier(_), [Token::Symbol(colon), Token::Whitespace, after @ ..])
                if colon == ":" && line.contains('(') && line.contains("fn") =>
            {
                after
            }
            _ => {
                line.push_str(first.text());
                others
            }
        };
    }
    line
}

/// The lists to which adding is a break: the variants of an exhaustive enum, the fields of a struct
/// that users can build, and what a trait requires. Each is one line, so that any change removes it.
fn closed_lists(doc: &Value) -> Vec<String> {
    let item = |id: &Value| &doc["index"][id.to_string()];
    let names = |ids: &Value, keep: fn(&Value) -> bool| {
        let members = ids.as_array().into_iter().flatten().map(item);
        let names = members.filter(|it| keep(it)).map(|it| it["name"].as_str());
        Vec::from_iter(names.flatten().collect::<std::collections::BTreeSet<_>>()).join(", ")
    };
    let required = |member: &Value| {
        let inner = &member["inner"];
        let unset = |kind: &str, key: &str| inner.get(kind).is_some_and(|it| it[key].is_null());
        inner["function"]["has_body"] == false
            || unset("assoc_type", "type")
            || unset("assoc_const", "value")
    };
    let line = |it: &Value| {
        let (name, inner, attributes) =
            (it["name"].as_str()?, &it["inner"], it["attrs"].to_string());
        // The ABI's structs grow at the end, and the headers' records watch them.
        if attributes.contains("non_exhaustive") || attributes.contains("repr(C)") {
            return None;
        }
        let fields = [
            &inner["struct"]["kind"]["plain"],
            &inner["variant"]["kind"]["struct"],
        ];
        let (verb, list) = if let Some(it) = inner.get("enum") {
            ("has only", names(&it["variants"], |_| true))
        } else if let Some(it) = inner.get("trait") {
            ("requires only", names(&it["items"], required))
        } else {
            let open = fields
                .iter()
                .find(|it| it["has_stripped_fields"] == false)?;
            ("has only", names(&open["fields"], |_| true))
        };
        Some(format!("{name} {verb} {{{list}}}"))
    };
    let all = doc["index"]
        .as_object()
        .into_iter()
        .flat_map(|it| it.values());
    all.filter(|it| it["crate_id"] == 0)
        .filter_map(line)
        .collect()
}
