//! The `layers` suite: no module of the core imports from a layer above its own.
//!
//! A path may leave its layer only as `crate::LAYER::…`, since any other way could hide an upward
//! import. Tests and documentation may name anything.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use proc_macro2::{TokenStream, TokenTree};
use quote::ToTokens;
use syn::parse::{ParseStream, Parser};
use syn::visit::{self, Visit};
use xshell::Shell;

/// These are the modules of each layer, from the bottom up.
const LAYERS: &[&[&str]] = &[
    &["base"],
    &["driver"],
    &["lifetime"],
    &["pin"],
    &["pool"],
    &["memory"],
    &["transfer"],
    &["offload"],
    &["doctor", "stats", "trim", "bindings"],
];

pub fn suite(sh: &Shell) -> Result<()> {
    let faults = faults_in(&sh.current_dir().join("crates/hostpin/src"))?;
    faults.iter().for_each(|fault| println!("{fault}"));
    ensure!(
        faults.is_empty(),
        "{} imports break the order of the layers in docs/architecture.md",
        faults.len()
    );
    Ok(())
}

fn faults_in(source: &Path) -> Result<Vec<String>> {
    let mut walker = Walker {
        files_left: vec![("lib.rs".into(), Vec::new())],
        ..Walker::default()
    };
    while let Some((mut file, module)) = walker.files_left.pop() {
        if !source.join(&file).exists() {
            file = file.with_extension("").join("mod.rs");
        }
        let name = || file.display().to_string();
        let text = fs::read_to_string(source.join(&file)).with_context(name)?;
        let syntax = syn::parse_file(&text).with_context(name)?;
        (walker.file, walker.module) = (file, module);
        walker.visit_file(&syntax);
    }
    Ok(walker.faults)
}

fn layer_of(module: &str) -> Option<usize> {
    LAYERS.iter().position(|layer| layer.contains(&module))
}

#[derive(Default)]
struct Walker {
    file: PathBuf,
    /// This is the path of the module being read. It is empty in the crate's root.
    module: Vec<String>,
    files_left: Vec<(PathBuf, Vec<String>)>,
    faults: Vec<String>,
}

impl Walker {
    fn report(&mut self, at: proc_macro2::Span, fault: &str) {
        let (file, line) = (self.file.display(), at.start().line);
        self.faults.push(format!("{file}:{line}: {fault}"));
    }

    /// Checks each path in `tokens`. Working on tokens finds those inside macros too.
    fn check(&mut self, tokens: TokenStream) {
        let tokens: Vec<_> = tokens.into_iter().collect();
        let is = |at: usize, text: &str| tokens.get(at).is_some_and(|it| it.to_string() == text);
        for (at, token) in tokens.iter().enumerate() {
            match token {
                _ if self.module.is_empty() => {}
                TokenTree::Group(group) => self.check(group.stream()),
                _ if is(at, "crate") && is(at + 1, "as") => self.check_import(token),
                _ if is(at, "crate") && is(at + 1, ":") => {
                    tokens
                        .get(at + 3)
                        .into_iter()
                        .for_each(|it| self.check_import(it));
                }
                _ if is(at, "super") && (is(at + 1, ":") || is(at + 1, "as")) => {
                    let chain = (at..).step_by(3).take_while(|at| is(*at, "super"));
                    if chain.count() == self.module.len() {
                        self.report(token.span(), "super leaves the layer; write crate::LAYER");
                    }
                }
                _ => {}
            }
        }
    }

    /// Checks what follows `crate::`, which is a name or a list in braces.
    fn check_import(&mut self, import: &TokenTree) {
        if let TokenTree::Group(list) = import {
            let tokens: Vec<_> = list.stream().into_iter().collect();
            let items = tokens.split(|it| it.to_string() == ",");
            return items
                .filter_map(<[_]>::first)
                .for_each(|it| self.check_import(it));
        }
        let (name, own) = (import.to_string(), &self.module[0]);
        let fault = match layer_of(&name) {
            None => format!("{name} comes through the crate's root; import it from its layer"),
            layer if layer > layer_of(own) => format!("{own} imports {name}, which is above it"),
            _ => return,
        };
        self.report(import.span(), &fault);
    }
}

/// Says whether `node` has `#[cfg(test)]`, or the same for `doctest` or `loom`.
fn is_for_tests(node: &impl ToTokens) -> bool {
    let leading = |input: ParseStream<'_>| {
        let attributes = syn::Attribute::parse_outer(input)?;
        input.parse::<TokenStream>().map(|_| attributes)
    };
    let attributes = leading.parse2(node.to_token_stream()).unwrap_or_default();
    let conditions = attributes.iter().filter(|it| it.path().is_ident("cfg"));
    (conditions.filter_map(|it| it.parse_args::<syn::Ident>().ok()))
        .any(|it| it == "test" || it == "doctest" || it == "loom")
}

impl Visit<'_> for Walker {
    fn visit_item(&mut self, item: &syn::Item) {
        if !is_for_tests(item) {
            visit::visit_item(self, item);
        }
    }

    fn visit_impl_item(&mut self, item: &syn::ImplItem) {
        if !is_for_tests(item) {
            visit::visit_impl_item(self, item);
        }
    }

    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        let name = item.ident.to_string();
        if self.module.is_empty() && layer_of(&name).is_none() {
            return self.report(item.ident.span(), &format!("{name} is in no layer"));
        }
        self.module.push(name);
        match item.content {
            Some(_) => visit::visit_item_mod(self, item),
            None => {
                let file = PathBuf::from_iter(&self.module).with_extension("rs");
                self.files_left.push((file, self.module.clone()));
            }
        }
        self.module.pop();
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.check(item.tree.to_token_stream());
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.check(path.to_token_stream());
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.check(call.to_token_stream());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Checks a crate whose `pin::job` holds `code`.
    fn faults_of(code: &str) -> Vec<String> {
        let sh = Shell::new().unwrap();
        let source = sh.create_temp_dir().unwrap();
        sh.change_dir(source.path());
        sh.write_file("lib.rs", "mod pin; pub use crate::pin::Job;")
            .unwrap();
        sh.write_file("pin/mod.rs", "mod job;").unwrap();
        sh.write_file("pin/job.rs", format!("\n{code}")).unwrap();
        faults_in(source.path()).unwrap()
    }

    #[test]
    fn every_way_to_reach_upward_is_a_fault() {
        let (above, root, out) = ("imports pool", "crate's root", "leaves the layer");
        for (code, complaint) in [
            ("use crate::pool::Pool;", above),
            ("use crate::{base::{Error, Result}, pool::Pool};", above),
            ("fn f() { crate::pool::trim() }", above),
            ("struct S(Vec<crate::pool::Pool>);", above),
            ("fn f() { log::warn!(\"{}\", crate::pool::NAME); }", above),
            ("#[cfg(not(test))] use crate::pool;", above),
            ("mod inner { use crate::pool; }", above),
            ("use crate::Error;", root),
            ("use crate::*;", root),
            ("use crate as root;", root),
            ("use super::super::base::Error;", out),
            ("mod inner { use super::super::super::pool; }", out),
        ] {
            let faults = faults_of(code);
            let [fault] = &faults[..] else {
                panic!("{code}: {faults:?}")
            };
            assert!(
                fault.starts_with("pin/job.rs:2: ") && fault.contains(complaint),
                "{fault}"
            );
        }
    }

    #[test]
    fn lower_layers_its_own_tests_and_documentation_are_allowed() {
        let code = "
            use crate::{base::Error, pin::Chunk};
            use super::Pin;
            /// See [`crate::pool::Pool`].
            pub(crate) mod inner { pub(super) use super::super::Pin; }
            impl Pin { #[cfg(test)] fn pool() -> crate::Pool {} }
            #[cfg(test)] mod tests { use crate::pool::Pool; }";
        assert_eq!(faults_of(code), [""; 0]);
    }

    #[test]
    fn a_module_outside_the_layers_is_a_fault() {
        let mut walker = Walker::default();
        walker.visit_file(&syn::parse_file("mod helpers;").unwrap());
        assert_eq!(walker.faults, [":1: helpers is in no layer"]);
    }
}
