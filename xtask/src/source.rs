//! A crate's own source, parsed: its modules without the code that only tests and models compile.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use proc_macro2::{TokenStream, TokenTree};
use quote::ToTokens;
use syn::visit_mut::{self, VisitMut};
use syn::{Attribute, Block, Item, ItemImpl};

/// A module, in a file of its own or inside another's.
pub struct Module {
    /// Its file, from the crate's `src`.
    pub file: PathBuf,
    /// Its path from the crate's root.
    pub path: Vec<String>,
    /// The path of the module that its file as a whole is.
    pub file_path: Vec<String>,
    /// Its items, less its modules.
    pub items: Vec<Item>,
    /// The names of its modules that are borrowed from another crate by `#[path]`.
    pub borrowed: Vec<String>,
}

/// The modules of the crate whose root is the file `root`. Files that it borrows from another
/// crate by `#[path]` are left out.
pub fn modules(root: &Path) -> Result<Vec<Module>> {
    let (src, file) = root.parent().zip(root.file_name()).context("the root is no file")?;
    let mut all = Vec::new();
    add_file(src, file.into(), Vec::new(), &mut all)?;
    Ok(all)
}

fn add_file(src: &Path, file: PathBuf, path: Vec<String>, all: &mut Vec<Module>) -> Result<()> {
    let parse = || anyhow::Ok(syn::parse_file(&fs::read_to_string(src.join(&file))?)?);
    let items = parse().with_context(|| format!("cannot read {}", file.display()))?.items;
    add_module(
        src,
        Module { file, file_path: path.clone(), path, items, borrowed: Vec::new() },
        all,
    )
}

fn add_module(src: &Path, mut module: Module, all: &mut Vec<Module>) -> Result<()> {
    for mut item in std::mem::take(&mut module.items).into_iter().filter(is_in_product) {
        WithoutTests.visit_item_mut(&mut item);
        let Item::Mod(child) = item else {
            module.items.push(item);
            continue;
        };
        let path = [&module.path[..], &[child.ident.to_string()]].concat();
        if let Some((_, items)) = child.content {
            let (file, file_path) = (module.file.clone(), module.file_path.clone());
            add_module(src, Module { file, path, file_path, items, borrowed: Vec::new() }, all)?;
        } else if child.attrs.iter().any(|attribute| attribute.path().is_ident("path")) {
            module.borrowed.push(child.ident.to_string());
        } else {
            let folder = PathBuf::from_iter(&path);
            let file = Some(folder.with_extension("rs")).filter(|file| src.join(file).exists());
            add_file(src, file.unwrap_or(folder.join("mod.rs")), path, all)?;
        }
    }
    all.push(module);
    Ok(())
}

/// Removes the methods and statements that are not [in the product](is_in_product).
struct WithoutTests;

impl VisitMut for WithoutTests {
    fn visit_item_impl_mut(&mut self, block: &mut ItemImpl) {
        block.items.retain(is_in_product);
        visit_mut::visit_item_impl_mut(self, block);
    }

    fn visit_block_mut(&mut self, block: &mut Block) {
        block.stmts.retain(is_in_product);
        visit_mut::visit_block_mut(self, block);
    }
}

/// Whether no `cfg` on the item needs `test` or `loom`.
fn is_in_product<T: ToTokens>(item: &T) -> bool {
    fn needs_tests(condition: TokenStream) -> bool {
        let mut negated = false;
        condition.into_iter().any(|token| match token {
            TokenTree::Ident(word) => {
                negated = word == "not";
                word == "test" || word == "loom"
            }
            TokenTree::Group(inner) => !negated && needs_tests(inner.stream()),
            _ => false,
        })
    }
    let leading = |input: syn::parse::ParseStream<'_>| {
        let attributes = input.call(Attribute::parse_outer)?;
        input.parse::<TokenStream>().map(|_| attributes)
    };
    let attributes = syn::parse::Parser::parse2(leading, item.to_token_stream());
    let mut conditions = attributes.into_iter().flatten().filter(|it| it.path().is_ident("cfg"));
    !conditions.any(|condition| needs_tests(condition.meta.to_token_stream()))
}

/// The name of the type that an `impl` is for, without its path and its arguments.
pub fn name_of(type_: &syn::Type) -> String {
    match type_ {
        syn::Type::Path(it) => it.path.segments.last().map(|last| last.ident.to_string()),
        _ => None,
    }
    .unwrap_or_default()
}

/// Writes a crate of those files into a new folder, and reads it.
#[cfg(test)]
pub fn example(files: &[(&str, &str)]) -> Vec<Module> {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let file = folder.path().join(name);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, text).unwrap();
    }
    modules(&folder.path().join("lib.rs")).unwrap()
}
