//! The shape of the source: imports run one way, and each of the core's types has its own name.

mod imports;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use petgraph::algo::tarjan_scc;
use petgraph::graphmap::DiGraphMap;

use crate::host;
use crate::source::{self, Module};
use imports::{Import, imports, type_name};

/// The core's layers, lowest first. A module may import only from the rows before its own.
const LAYERS: &[&[&str]] = &[
    &["error", "snapshot"],
    &["size", "sys"],
    &["runtime"],
    &["memory"],
    &["settings"],
    &["metrics", "registrar"],
    &["witness"],
    &["domain"],
    &["pool", "cache"],
    &["arena"],
];

const OTHER_CRATES: [&str; 5] = ["c", "cli", "hooks", "loopback", "py"];

/// All that is wrong, each as a paragraph.
pub fn faults() -> Result<Vec<String>> {
    let read =
        |name: &str| source::modules(&host::root().join(format!("crates/{name}/src/lib.rs")));
    let core = read("pinhold")?;
    let used = imports(&core);
    let mut faults = [upward(&used, LAYERS), cycles(&used), names_used_twice(&core)].concat();
    for name in OTHER_CRATES.map(|name| format!("pinhold-{name}")) {
        faults.extend(cycles(&imports(&read(&name)?)).iter().map(|it| format!("{name}: {it}")));
    }
    Ok(faults)
}

fn describe(import: &Import) -> String {
    format!("{} uses {}", import.from.join("/"), import.what)
}

fn upward(imports: &[Import], layers: &[&[&str]]) -> Vec<String> {
    let row = |name: &String| layers.iter().position(|row| row.contains(&name.as_str()));
    let fault = |import: &Import| {
        let (from, to) = (import.from.first()?, import.to.first()?);
        match (row(from), row(to)) {
            _ if from == to => None,
            (Some(from), Some(to)) if to < from => None,
            (Some(_), Some(_)) => Some(format!("{}, which is not below it", describe(import))),
            _ => Some(format!("{}: add the new module to LAYERS in {}", describe(import), file!())),
        }
    };
    BTreeSet::from_iter(imports.iter().filter_map(fault)).into_iter().collect()
}

/// Cycles among the files of each folder, where a folder inside it counts as one file.
fn cycles(imports: &[Import]) -> Vec<String> {
    let mut graph = DiGraphMap::<_, _>::new();
    for import in imports {
        let depth = import.from.iter().zip(&import.to).take_while(|(a, b)| a == b).count();
        let [from, to] = [&import.from, &import.to].map(|path| (&path[..depth], path.get(depth)));
        graph.add_edge(from, to, import);
    }
    let explain = |files: Vec<_>| {
        let inside = graph.all_edges().filter(|(a, b, _)| files.contains(a) && files.contains(b));
        let lines = BTreeSet::from_iter(inside.map(|(.., import)| describe(import)));
        format!("these imports form a cycle:\n    {}", Vec::from_iter(lines).join("\n    "))
    };
    tarjan_scc(&graph).into_iter().filter(|files| files.len() > 1).map(explain).collect()
}

fn names_used_twice(modules: &[Module]) -> Vec<String> {
    let mut files = BTreeMap::<_, BTreeSet<_>>::new();
    for module in modules {
        for name in module.items.iter().filter_map(type_name) {
            files.entry(name).or_default().insert(module.file.display().to_string());
        }
    }
    files.retain(|_, files| files.len() > 1);
    let fault =
        |(name, files)| format!("{name} is defined in {}", Vec::from_iter(files).join(", "));
    files.into_iter().map(fault).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::source::example;

    fn cycles_with(low: &str, high: &str) -> usize {
        let modules = example(&[
            ("lib.rs", "mod part; pub use part::Top;"),
            ("part/mod.rs", "mod low; mod high; pub use high::Top;"),
            ("part/low.rs", &format!("pub struct Low; {low}")),
            ("part/high.rs", &format!("use super::low::Low; pub struct Top; {high}")),
        ]);
        cycles(&imports(&modules)).len()
    }

    #[test]
    fn every_way_back_up_is_a_cycle() {
        assert_eq!(cycles_with("use std::fmt; #[cfg(test)] use crate::Top;", ""), 0);
        for low in [
            "use super::high::{self, Top};",
            "use super::*;",
            "#[cfg(not(test))] use crate::Top;",
            "mod inner { fn f() { assert!(super::super::high::g()) } }",
        ] {
            assert_eq!(cycles_with(low, ""), 1, "{low}");
        }
        let extension = "impl Low { pub fn refill(&self) {} }";
        for low in ["impl Low { fn f(&self) { self.refill() } }", "fn f(it: Low) { it.refill() }"] {
            assert_eq!((cycles_with(low, ""), cycles_with(low, extension)), (0, 1), "{low}");
        }
    }

    #[test]
    fn a_layer_imports_only_from_rows_before_it_and_has_its_own_names() {
        let modules = example(&[
            ("lib.rs", "mod a; mod b;"),
            ("a.rs", "pub struct Same;"),
            ("b.rs", "use crate::a; enum Same {}"),
        ]);
        let faults = |layers| upward(&imports(&modules), layers).len();
        assert_eq!(faults(&[&["a"], &["b"]]), 0);
        assert_eq!([&[&["b"][..], &["a"]][..], &[&["a", "b"]], &[&["a"]]].map(faults), [1; 3]);
        assert_eq!(names_used_twice(&modules), ["Same is defined in a.rs, b.rs"]);
    }
}
