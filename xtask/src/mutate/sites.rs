//! Finding the fences and orderings in the source, and making each one switchable.

use std::ops::Range;
use std::path::PathBuf;

use proc_macro2::{TokenStream, TokenTree};
use quote::ToTokens;
use syn::{ImplItem, Item};

use crate::source::{Module, name_of};

const ORDERING: &str = "::std::sync::atomic::Ordering";

/// One change to one place in the source.
pub struct Mutant {
    pub file: PathBuf,
    pub line: usize,
    /// Its file, function and change. Unlike the line, these outlast most edits.
    pub name: String,
    pub is_fence: bool,
    /// The bytes of the path that it replaces.
    bytes: Range<usize>,
    replacement: String,
}

pub fn mutants(modules: &[Module]) -> Vec<Mutant> {
    let mut all = Vec::new();
    for module in modules {
        let mut search = |owner: String, code: TokenStream| {
            let owner = format!("{} {owner}", module.file.display());
            Search { module, owner, found: &mut all }.scan(code, "");
        };
        for item in &module.items {
            match item {
                Item::Use(_) => {}
                Item::Impl(block) => {
                    for item in &block.items {
                        let ImplItem::Fn(method) = item else { continue };
                        let name = format!("{}::{}", name_of(&block.self_ty), method.sig.ident);
                        search(name, method.block.to_token_stream());
                    }
                }
                Item::Fn(it) => search(it.sig.ident.to_string(), it.block.to_token_stream()),
                Item::Macro(it) => {
                    let name = it.ident.as_ref().or(it.mac.path.get_ident());
                    search(format!("{}!", name.to_token_stream()), it.mac.tokens.clone());
                }
                _ => search("item".into(), item.to_token_stream()),
            }
        }
    }
    all.sort_by(|a, b| (&a.file, a.bytes.start).cmp(&(&b.file, b.bytes.start)));
    for later in (0..all.len()).rev() {
        let earlier = all[..later].iter().filter(|it| it.name == all[later].name).count();
        if earlier > 0 {
            all[later].name += &format!(" #{}", earlier + 1);
        }
    }
    all
}

struct Search<'a> {
    module: &'a Module,
    owner: String,
    found: &'a mut Vec<Mutant>,
}

impl Search<'_> {
    /// `call` is the function that `code` is the arguments of. It reads tokens and no syntax tree,
    /// so that it also sees into macros.
    fn scan(&mut self, code: TokenStream, call: &str) {
        let tokens = Vec::from_iter(code);
        let text = |at: usize| match tokens.get(at) {
            Some(TokenTree::Group(_)) | None => String::new(),
            Some(token) => token.to_string(),
        };
        let (mut at, mut argument) = (0, 0);
        while at < tokens.len() {
            let (first, before) = (at, text(at.wrapping_sub(1)));
            if let TokenTree::Group(group) = &tokens[at] {
                self.scan(group.stream(), &before);
            } else if text(at) == "," {
                argument += 1;
            } else if text(at) == "use" && text(at + 1) != "<" {
                at = (at..tokens.len()).find(|&at| text(at) == ";").unwrap_or(at);
            } else if matches!(tokens[at], TokenTree::Ident(_)) && before != "." && before != "fn" {
                let mut path = text(at);
                while text(at + 1) == ":" && text(at + 2) == ":" && !text(at + 3).is_empty() {
                    at += 3;
                    path = format!("{path}::{}", text(at));
                }
                let bytes =
                    tokens[first].span().byte_range().start..tokens[at].span().byte_range().end;
                let line = tokens[at].span().start().line;
                let is_called = matches!(tokens.get(at + 1), Some(TokenTree::Group(_)));
                self.add(&path, is_called, (call, argument), line, bytes);
            }
            at += 1;
        }
    }

    fn add(
        &mut self,
        path: &str,
        is_called: bool,
        (call, argument): (&str, usize),
        line: usize,
        bytes: Range<usize>,
    ) {
        let last = path.rsplit("::").next().unwrap_or(path);
        let is_barrier = path.contains("barrier::")
            || is_called && self.module.path.ends_with(&["barrier".into()]);
        let mut push = |change: String, is_fence, replacement| {
            let (file, name) = (self.module.file.clone(), format!("{} {change}", self.owner));
            self.found.push(Mutant {
                file,
                line,
                name,
                is_fence,
                bytes: bytes.clone(),
                replacement,
            });
        };
        match last {
            "light" | "full" | "heavy" if is_barrier => {
                push(format!("no {last} barrier"), true, "(|| ()) as fn()".into());
                if last == "heavy" {
                    let full = path.replace("heavy", "full");
                    push("heavy barrier to full".into(), true, format!("{full} as fn()"));
                }
            }
            "fence" | "compiler_fence" if is_called => {
                push(format!("no {last}"), true, format!("(|_| ()) as fn({ORDERING})"));
            }
            _ => {
                // The ordering for a failed exchange is that of a load.
                let is_load = matches!(
                    (call, argument),
                    ("load", _)
                        | ("fetch_update", 1)
                        | ("compare_exchange" | "compare_exchange_weak", 3)
                );
                let weaker: &[_] = match (last, call) {
                    ("SeqCst", "fence" | "compiler_fence") => &["AcqRel"],
                    ("Acquire" | "Release", "fence" | "compiler_fence") => &[],
                    ("SeqCst", _) if is_load => &["Acquire", "Relaxed"],
                    ("SeqCst", "store") => &["Release", "Relaxed"],
                    ("SeqCst", _) => &["AcqRel", "Relaxed"],
                    ("AcqRel", _) => &["Acquire", "Release"],
                    ("Acquire" | "Release", _) => &["Relaxed"],
                    _ => &[],
                };
                for weaker in weaker {
                    push(
                        format!("{call} {last} to {weaker}"),
                        false,
                        format!("{ORDERING}::{weaker}"),
                    );
                }
            }
        }
    }
}

/// `text` with each of `mutants` behind a test of its number.
pub fn with_switches(text: &str, mutants: &[(usize, &Mutant)]) -> String {
    let mut text = text.to_owned();
    for place in mutants.chunk_by(|(_, a), (_, b)| a.bytes == b.bytes).rev() {
        let bytes = place[0].1.bytes.clone();
        let arm = |(number, mutant): &(usize, &Mutant)| {
            format!("if crate::mutant::is({number}) {{ {} }} else ", mutant.replacement)
        };
        let arms = String::from_iter(place.iter().map(arm));
        text.replace_range(bytes.clone(), &format!("({arms}{{ {} }})", &text[bytes]));
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_fence_and_ordering_of_the_product_is_found_and_switched() {
        let text = "use atomic::Ordering::Acquire;
            // Release, in a comment with an é.
            impl Gate { fn enter(&self) {
                self.0.store(1, Relaxed); run(barrier::light); self.fence();
                assert!(self.1.load(Ordering::Acquire) + self.2.load(Acquire) > 0);
            } }
            fn close() { barrier::heavy(); fence(Acquire); A.compare_exchange(0, 1, AcqRel, SeqCst); }
            #[cfg(all(test, loom))] mod tests { fn model() { fence(SeqCst) } }";
        let found = mutants(&crate::source::example(&[("lib.rs", text)]));
        assert_eq!(
            Vec::from_iter(found.iter().map(|it| it.name.strip_prefix("lib.rs ").unwrap())),
            [
                "Gate::enter no light barrier",
                "Gate::enter load Acquire to Relaxed",
                "Gate::enter load Acquire to Relaxed #2",
                "close no heavy barrier",
                "close heavy barrier to full",
                "close no fence",
                "close compare_exchange AcqRel to Acquire",
                "close compare_exchange AcqRel to Release",
                "close compare_exchange SeqCst to Acquire",
                "close compare_exchange SeqCst to Relaxed",
            ]
        );
        let switched = with_switches(text, &Vec::from_iter(found.iter().enumerate()));
        syn::parse_file(&switched).unwrap();
        let expected = format!(
            "load((if crate::mutant::is(1) {{ {ORDERING}::Relaxed }} else {{ Ordering::Acquire }}))"
        );
        assert!(switched.contains(&expected), "{switched}");
    }
}
