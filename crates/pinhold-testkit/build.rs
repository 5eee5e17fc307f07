//! Builds the libraries of `loops/` and `gpu/`, where this machine has what they need. The tests that would
//! load a missing one say that they are skipped.

use std::process::Command;
use std::{env, fs};

fn main() {
    println!("cargo::rerun-if-changed=loops");
    let folder = env::var("OUT_DIR").expect("cargo sets it");
    for (name, libraries) in [("fabric", &["-lfabric"][..]), ("ucx", &["-lucp", "-lucs"])] {
        let library = format!("{folder}/{name}.so");
        // An old one must not stand in for one that no longer builds.
        let _ = fs::remove_file(&library);
        if env::var("TARGET") == env::var("HOST") {
            let mut compiler = Command::new("cc");
            compiler.args(["-shared", "-fPIC", "-g", "-o", &library, &format!("loops/{name}.c")]);
            let _ = compiler.args(libraries).status();
        }
    }
    println!("cargo::rerun-if-changed=gpu");
    let fakes = format!("{folder}/gpu");
    let _ = fs::remove_dir_all(&fakes);
    if env::var("TARGET") == env::var("HOST") {
        let _ = Command::new("sh").args(["gpu/build.sh", &fakes]).status();
    }
}
