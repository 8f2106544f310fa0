//! The proxy's layers, where the compiler doesn't hold them by itself.

#![cfg(test)]

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// Each may use only those before it.
const CRATES: [&str; 8] =
    ["net", "metrics", "protocol", "fleet", "request", "relay", "audit", "proxy"];

fn folder(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("proxy").join(if name == "proxy" {
        ""
    } else {
        name
    })
}

#[test]
fn a_crate_uses_only_those_before_it() {
    for (place, name) in CRATES.into_iter().enumerate() {
        let manifest = fs::read_to_string(folder(name).join("Cargo.toml")).unwrap();
        let apart = (name == "audit").then_some("relay");
        for other in CRATES[place..].iter().copied().chain(apart).chain(["kernels", "shadow"]) {
            assert!(!manifest.contains(&format!("plumbline-{other}.")), "{name} uses {other}");
        }
    }
}

#[test]
fn no_crate_has_an_import_circle_between_its_top_level_modules() {
    for name in CRATES {
        let mut imports = BTreeMap::new();
        for entry in fs::read_dir(folder(name).join("src")).unwrap() {
            let path = entry.unwrap().path();
            let module = path.file_stem().unwrap().to_str().unwrap().to_owned();
            let mut used = imports_of(&path, 1);
            used.remove(&module);
            imports.insert(module, used);
        }
        assert!(imports.values().any(|used| !used.is_empty()), "found no imports in {name}");
        // What is left once every module that needs no other has gone is a circle, or leads to one.
        while let Some(leaf) =
            imports.iter().find(|(_, used)| used.iter().all(|it| !imports.contains_key(it)))
        {
            imports.remove(&leaf.0.clone());
        }
        assert!(imports.is_empty(), "in {name}: {imports:#?}");
    }
}

/// The first names of the paths that start at the crate's root, in a module `depth` below it.
fn imports_of(path: &Path, depth: usize) -> BTreeSet<String> {
    if path.is_dir() {
        let of_child =
            |child: PathBuf| imports_of(&child, depth + usize::from(!child.ends_with("mod.rs")));
        return fs::read_dir(path)
            .unwrap()
            .flat_map(|entry| of_child(entry.unwrap().path()))
            .collect();
    }
    let source = fs::read(path).ok().filter(|_| path.extension().is_some_and(|it| it == "rs"));
    let source = String::from_utf8(source.unwrap_or_default()).unwrap();
    let (own, _tests) = source.split_once("#[cfg(test)]\nmod tests {").unwrap_or((&source, ""));
    let code = own.lines().filter(|line| !line.trim_start().starts_with("//")).collect::<String>();
    let name = |path: &str| {
        path.trim().split(|c: char| !c.is_alphanumeric() && c != '_').next().map(str::to_owned)
    };
    let roots = ["crate::".to_owned(), "super::".repeat(depth)];
    let paths = roots.iter().flat_map(|root| code.split(root).skip(1));
    paths
        .flat_map(|path| match path.strip_prefix('{') {
            Some(list) => list.split('}').next().unwrap().split(',').filter_map(name).collect(),
            None => Vec::from_iter(name(path)),
        })
        .collect()
}
