//! A report as text, JSON and JUnit XML. Whatever a driver said stays text in each.

use std::fmt::{self, Write};

use accelerator_api::Capabilities;
use serde_json::{Value, json};

use crate::checks::list;
use crate::{CheckResult, Outcome, Report};

impl Outcome {
    pub(crate) fn to_json(&self) -> Value {
        match self {
            Self::Passed => json!({ "outcome": "passed" }),
            Self::Failed { expected, actual } => {
                json!({ "outcome": "failed", "expected": expected, "actual": actual })
            }
            Self::Unsupported { reason } => json!({ "outcome": "unsupported", "reason": reason }),
        }
    }
}

impl CheckResult {
    /// Why it failed, if it did, what it found out, and what the driver wrote.
    pub(crate) fn details(&self) -> String {
        let mut text = String::new();
        if let Outcome::Failed { expected, actual } = &self.outcome {
            let rule = self.rule;
            text = format!("rule:     {rule}\nexpected: {expected}\nhappened: {actual}\n");
        }
        for (label, lines) in [
            ("program:  ", self.program.as_deref().unwrap_or_default()),
            ("note:     ", &self.notes.join("\n")),
            ("output:   ", &self.output),
        ] {
            for line in lines.lines().filter(|line| !line.is_empty()) {
                text.extend([label, line, "\n"]);
            }
        }
        printable(&text)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "driver:  {}:{}", printable(&self.driver), self.device)?;
        if let Some(subject) = &self.subject {
            writeln!(f, "device:  {}", printable(&subject.device_name))?;
            if !subject.library.is_empty() {
                writeln!(f, "library: {}", printable(&subject.library))?;
            }
            writeln!(f, "claims:  {}", list(subject.capabilities))?;
        }
        writeln!(f)?;
        for result in &self.results {
            let name = &result.name;
            match &result.outcome {
                Outcome::Passed => writeln!(f, "passed       {name}"),
                Outcome::Unsupported { reason } => writeln!(f, "unsupported  {name}: {reason}"),
                Outcome::Failed { .. } => writeln!(f, "FAILED       {name}"),
            }?;
            for line in result.details().lines() {
                writeln!(f, "    {line}")?;
            }
        }
        let (passed, failed, unsupported) = (self.passed(), self.failed(), self.unsupported());
        writeln!(
            f,
            "\n{passed} passed, {failed} failed, {unsupported} unsupported"
        )?;
        self.caveat().map_or(Ok(()), |text| writeln!(f, "{text}"))
    }
}

impl Report {
    /// One JSON object, with the counts under `passed`, `failed` and `unsupported`.
    pub fn to_json(&self) -> String {
        let names = |capabilities: Capabilities| capabilities.names().collect::<Vec<_>>();
        let check = |result: &CheckResult| {
            let mut object = result.outcome.to_json();
            object["name"] = json!(result.name);
            object["rule"] = json!(result.rule);
            object["seconds"] = json!(result.duration.as_secs_f64());
            object["output"] = json!(result.output);
            if let Some(program) = &result.program {
                object["program"] = json!(program);
            }
            object
        };
        let subject = self.subject.as_ref();
        let found = self.results.iter().flat_map(|result| &result.notes);
        let report = json!({
            "driver": self.driver,
            "device": self.device,
            "device_name": subject.map(|it| &it.device_name),
            "library": subject.map(|it| &it.library),
            "claimed": names(subject.map(|it| it.capabilities).unwrap_or_default()),
            "verified": names(self.verified()),
            "passed": self.passed(),
            "failed": self.failed(),
            "unsupported": self.unsupported(),
            "notes": Vec::from_iter(self.caveat().into_iter().chain(found.map(String::as_str))),
            "checks": self.results.iter().map(check).collect::<Vec<_>>(),
        });
        format!("{report:#}")
    }

    /// A JUnit XML document, in which an unsupported check is a skipped test.
    pub fn to_junit(&self) -> String {
        let mut xml = String::new();
        // Writing to a string cannot fail.
        let _ = self.write_junit(&mut xml);
        xml
    }

    fn write_junit(&self, xml: &mut String) -> fmt::Result {
        let suite = escaped(&format!("{}:{}", self.driver, self.device));
        let (tests, failures, skipped) = (self.results.len(), self.failed(), self.unsupported());
        writeln!(xml, r#"<?xml version="1.0" encoding="UTF-8"?>"#)?;
        writeln!(xml, "<testsuites>")?;
        writeln!(
            xml,
            r#"  <testsuite name="{suite}" tests="{tests}" failures="{failures}" errors="0" skipped="{skipped}">"#
        )?;
        for result in &self.results {
            let (name, time) = (escaped(&result.name), result.duration.as_secs_f64());
            let text = escaped(&result.details());
            write!(
                xml,
                r#"    <testcase classname="{suite}" name="{name}" time="{time:.3}">"#
            )?;
            match &result.outcome {
                Outcome::Passed => Ok(()),
                Outcome::Unsupported { reason } => {
                    write!(xml, r#"<skipped message="{}"/>"#, escaped(reason))
                }
                Outcome::Failed { actual, .. } => {
                    write!(
                        xml,
                        r#"<failure message="{}">{text}</failure>"#,
                        escaped(actual)
                    )
                }
            }?;
            if !result.outcome.is_failure() && !text.is_empty() {
                write!(xml, "<system-out>{text}</system-out>")?;
            }
            writeln!(xml, "</testcase>")?;
        }
        if let Some(text) = self.caveat() {
            writeln!(xml, "    <system-out>{text}</system-out>")?;
        }
        writeln!(xml, "  </testsuite>\n</testsuites>")
    }
}

/// Spells out the characters that a terminal would obey, or that XML cannot hold.
fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if (c.is_control() && c != '\n' && c != '\t') || matches!(c, '\u{fffe}' | '\u{ffff}') {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

fn escaped(text: &str) -> String {
    let entities = [
        ("&", "&amp;"),
        ("<", "&lt;"),
        (">", "&gt;"),
        ("\"", "&quot;"),
        ("\n", "&#10;"),
    ];
    (entities.iter()).fold(printable(text), |text, (from, to)| text.replace(from, to))
}
