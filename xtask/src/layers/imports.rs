//! Which files of a crate depend on which: by a path, or by a method that another file defines.

use std::collections::BTreeMap;

use proc_macro2::{Delimiter, TokenStream, TokenTree};
use quote::ToTokens;
use syn::{ImplItem, Item, UseTree};

use crate::source::{Module, name_of};

type Path = Vec<String>;

/// One file's dependence on another. Both are paths of modules.
pub struct Import {
    pub from: Path,
    pub to: Path,
    /// What the first names in the second.
    pub what: String,
}

pub fn imports(modules: &[Module]) -> Vec<Import> {
    let (exports, methods) = (root_exports(modules), methods(modules));
    let mut all = Vec::new();
    for module in modules {
        for item in &module.items {
            let mut found = Mentions::default();
            match item {
                Item::Use(item) => flatten(&item.tree, Vec::new(), &mut found.paths),
                _ => found.scan(item.to_token_stream()),
            }
            let by_path = found.paths.iter().filter_map(|path| {
                Some((resolve(modules, &exports, module, path)?, path.join("::")))
            });
            let own_type = match item {
                Item::Impl(block) => name_of(&block.self_ty),
                _ => String::new(),
            };
            let by_call = found.calls.iter().filter_map(|(name, on_self)| {
                let candidates = methods.get(name)?;
                let method = match &candidates[..] {
                    _ if *on_self => candidates.iter().find(|it| it.of == own_type)?,
                    // The receiver's type is unknown, so the name alone must tell. A method that is
                    // taken for one of the standard library's needs another name.
                    [only] if only.is_extension && only.file.first() == module.path.first() => only,
                    _ => return None,
                };
                Some((method.file.clone(), format!("{}::{name}", method.of)))
            });
            let from = &module.file_path;
            let others = by_path.chain(by_call).filter(|(to, _)| to != from);
            all.extend(others.map(|(to, what)| Import { from: from.clone(), to, what }));
        }
    }
    all
}

#[derive(Default)]
struct Mentions {
    paths: Vec<Path>,
    /// The names of methods, and whether each is called on `self`.
    calls: Vec<(String, bool)>,
}

impl Mentions {
    /// It reads tokens and no syntax tree, so that it also sees into macros.
    fn scan(&mut self, tokens: TokenStream) {
        let tokens = Vec::from_iter(tokens);
        let text = |at: usize| match tokens.get(at) {
            Some(TokenTree::Group(it)) if it.delimiter() == Delimiter::Parenthesis => "(".into(),
            Some(TokenTree::Group(_)) => String::new(),
            other => other.map(ToString::to_string).unwrap_or_default(),
        };
        let is_name = |at: usize| matches!(tokens.get(at), Some(TokenTree::Ident(_)));
        let mut at = 0;
        while at < tokens.len() {
            if let TokenTree::Group(group) = &tokens[at] {
                self.scan(group.stream());
            } else if text(at) == "." && is_name(at + 1) && text(at + 2) == "(" {
                self.calls.push((text(at + 1), text(at.wrapping_sub(1)) == "self"));
            } else if is_name(at) {
                let mut path = vec![text(at)];
                while text(at + 1) == ":" && text(at + 2) == ":" && is_name(at + 3) {
                    at += 3;
                    path.push(text(at));
                }
                if let [.., type_, name] = &path[..] {
                    if type_.starts_with(char::is_uppercase) {
                        self.calls.push((name.clone(), type_ == "Self"));
                    }
                    self.paths.push(path);
                }
            }
            at += 1;
        }
    }
}

fn flatten(tree: &UseTree, prefix: Path, paths: &mut Vec<Path>) {
    let and = |name: &syn::Ident| [&prefix[..], &[name.to_string()]].concat();
    match tree {
        UseTree::Path(it) => flatten(&it.tree, and(&it.ident), paths),
        UseTree::Name(it) => paths.push(and(&it.ident)),
        UseTree::Rename(it) => paths.push(and(&it.ident)),
        UseTree::Glob(_) => paths.push(prefix),
        UseTree::Group(it) => it.items.iter().for_each(|it| flatten(it, prefix.clone(), paths)),
    }
}

/// The paths that the crate's root imports. To name one there is to name the module that it is from.
fn root_exports(modules: &[Module]) -> Vec<Path> {
    let mut paths = Vec::new();
    for item in modules.iter().filter(|it| it.path.is_empty()).flat_map(|root| &root.items) {
        if let Item::Use(item) = item {
            flatten(&item.tree, Vec::new(), &mut paths);
        }
    }
    paths
}

/// The file that `path` leads into, if it is in this crate.
fn resolve(modules: &[Module], exports: &[Path], from: &Module, path: &[String]) -> Option<Path> {
    let find = |path: &[String]| modules.iter().find(|module| module.path == path);
    let mut here = from;
    for (index, step) in path.iter().enumerate() {
        here = match step.as_str() {
            "crate" => find(&[])?,
            "super" => find(here.path.split_last()?.1)?,
            "self" => here,
            _ => match find(&[&here.path[..], std::slice::from_ref(step)].concat()) {
                Some(child) => child,
                None if index == 0 => return None,
                None => match exports.iter().find(|it| it.last() == Some(step)) {
                    Some(export) if here.path.is_empty() => {
                        return resolve(modules, &[], here, export);
                    }
                    // A file that is borrowed by `#[path]` is a module that was not read.
                    _ if here.path.is_empty() && here.borrowed.contains(step) => return None,
                    _ => break,
                },
            },
        };
    }
    Some(here.file_path.clone())
}

struct Method {
    of: String,
    file: Path,
    /// Whether it is an inherent method in another file than its type's.
    is_extension: bool,
}

fn methods(modules: &[Module]) -> BTreeMap<String, Vec<Method>> {
    let mut all = BTreeMap::<_, Vec<_>>::new();
    for module in modules {
        for item in &module.items {
            let Item::Impl(block) = item else { continue };
            let of = name_of(&block.self_ty);
            let defines =
                |it: &Module| it.items.iter().any(|it| type_name(it).as_ref() == Some(&of));
            let is_own = defines(module) || !modules.iter().any(defines);
            for item in &block.items {
                let ImplItem::Fn(method) = item else { continue };
                // A private method cannot be what a file beside this one calls.
                let is_visible = !matches!(method.vis, syn::Visibility::Inherited);
                let (of, file) = (of.clone(), module.file_path.clone());
                let found = Method { of, file, is_extension: is_visible && !is_own };
                all.entry(method.sig.ident.to_string()).or_default().push(found);
            }
        }
    }
    all
}

pub fn type_name(item: &Item) -> Option<String> {
    match item {
        Item::Struct(it) => Some(it.ident.to_string()),
        Item::Enum(it) => Some(it.ident.to_string()),
        Item::Union(it) => Some(it.ident.to_string()),
        Item::Trait(it) => Some(it.ident.to_string()),
        Item::Type(it) => Some(it.ident.to_string()),
        _ => None,
    }
}
