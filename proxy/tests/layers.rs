//! The compiler keeps the crates apart. This does the same within each: no two modules of one folder import each other,
//! however indirectly. A folder's `mod.rs` counts as one of them.
//! Unit tests may import what they like.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// From the crate's root, such as `["server", "drain"]`.
type Name = Vec<String>;
/// The paths that each module's code names.
type Modules = BTreeMap<Name, Vec<Name>>;

#[test]
fn no_modules_import_each_other_in_a_circle() {
    let circles_in = |sources: &str| {
        let mut modules = Modules::new();
        read_folder(&Path::new(env!("CARGO_MANIFEST_DIR")).join(sources), &[], &mut modules);
        assert!(modules.len() > 10, "the sources in {sources} were not found");
        circles(&modules)
    };
    let circles = ["src", "broker/src", "engine/src", "host/src", "operator/src"].map(circles_in).concat();
    assert!(
        circles.is_empty(),
        "these imports lie on a circle; move what is shared to a leaf:\n{}",
        circles.join("\n")
    );
}

#[test]
fn a_circle_is_found_however_it_is_spelt() {
    let count = |files: &[(&str, &str)]| {
        let parsed = files.iter().map(|(name, code)| (segments(name), paths(code, &segments(name))));
        circles(&parsed.collect()).len()
    };
    assert_eq!(count(&[("a", "use crate::{b::B, c};"), ("b", "fn f() { crate::a::g() }"), ("c", "")]), 2);
    assert_eq!(count(&[("a", "fn f() { b::g() }"), ("a::b", "use super::A;")]), 2);
    assert_eq!(count(&[("a", "pub use self::{b::B, c::C};"), ("a::b", "use super::C;"), ("a::c", "// super::B")]), 0);
    assert_eq!(count(&[("a", "pub use self::{b::B, c::C};"), ("a::b", "use super::C;"), ("a::c", "super::B")]), 2);
}

fn read_folder(folder: &Path, parent: &[String], modules: &mut Modules) {
    let entries = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    for path in entries.filter(|path| path.file_stem().is_some_and(|stem| stem != "tests")) {
        let stem = path.file_stem().unwrap().to_str().unwrap();
        let name = if ["mod", "lib", "main"].contains(&stem) {
            parent.to_vec()
        } else {
            [parent, &[stem.to_owned()]].concat()
        };
        if path.is_dir() {
            read_folder(&path, &name, modules);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            modules.insert(name.clone(), paths(&std::fs::read_to_string(&path).unwrap(), &name));
        }
    }
}

fn segments(path: &str) -> Name {
    path.split("::").filter(|segment| !segment.is_empty()).map(str::to_owned).collect()
}

/// Each path in `code`, with braces spelt out. One that starts with no keyword is taken to name a child of `module`.
fn paths(code: &str, module: &[String]) -> Vec<Name> {
    let code = code.split("mod tests {").next().unwrap().replace("(in crate::", "(");
    let code: String = code.lines().flat_map(|line| [line.split("//").next().unwrap(), " "]).collect();
    let mut prefixes = vec![String::new()];
    let mut paths = Vec::new();
    for word in code.split_inclusive(|c: char| !(c.is_alphanumeric() || "_:".contains(c))) {
        let path = prefixes.last().unwrap().clone()
            + word.trim_end_matches(|c: char| !(c.is_alphanumeric() || "_:".contains(c)));
        if word.ends_with("::*") || (path.contains("::") && !path.ends_with("::")) {
            let mut name = module.to_vec();
            for segment in segments(&path) {
                match segment.as_str() {
                    "crate" => name.clear(),
                    "super" => drop(name.pop()),
                    "self" => {}
                    _ => name.push(segment),
                }
            }
            paths.push(name);
        }
        match word.chars().last() {
            Some('{') if word.ends_with("::{") => prefixes.push(path),
            Some('}') if prefixes.len() > 1 => drop(prefixes.pop()),
            _ => {}
        }
    }
    paths
}

/// The module that defines what `path` names, which its parent may only export.
fn home<'a>(path: &'a [String], modules: &'a Modules) -> &'a [String] {
    let depth = (0..=path.len()).rfind(|depth| modules.contains_key(&path[..*depth])).unwrap_or(0);
    let module = &path[..depth];
    let item = path.get(depth);
    let is_export = |other: &&Name| {
        other.len() > depth + 1
            && other.starts_with(module)
            && other.last() == item
            && modules.contains_key(&other[..=depth])
    };
    modules.get(module).and_then(|paths| paths.iter().find(is_export)).map_or(module, |export| home(export, modules))
}

fn circles(modules: &Modules) -> Vec<String> {
    // Each import counts in the folder where the two names part.
    let mut imports = BTreeMap::new();
    for (from, paths) in modules {
        for to in paths.iter().map(|path| home(path, modules)).filter(|to| to != from) {
            let depth = from.iter().zip(to).take_while(|(a, b)| a == b).count();
            let sibling = |name: &[String]| (name[..depth].to_vec(), name.get(depth).cloned());
            imports.insert((sibling(from), sibling(to)), format!("{} imports {}", from.join("::"), to.join("::")));
        }
    }
    let reaches = |start, goal| {
        let mut seen = BTreeSet::new();
        let mut open = vec![start];
        while let Some(next) = open.pop() {
            open.extend(imports.keys().filter(|(from, to)| from == next && seen.insert(to)).map(|(_, to)| to));
        }
        seen.contains(goal)
    };
    imports.iter().filter(|((from, to), _)| reaches(to, from)).map(|(_, import)| import.clone()).collect()
}
