//! Lists the files in `src/families`, so that a new family is one new file and no edit elsewhere.

use std::{env, error::Error, fmt::Write, fs, path::Path};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=src/families");
    let mut names = Vec::new();
    for entry in fs::read_dir("src/families")? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        names.extend(
            name.strip_suffix(".rs").filter(|name| !name.starts_with('.')).map(String::from),
        );
    }
    // A folder's own order differs between machines, and the image must not.
    names.sort();
    let (mut modules, mut list) = (String::new(), String::new());
    for name in names {
        let path = format!(r#"concat!(env!("CARGO_MANIFEST_DIR"), "/src/families/{name}.rs")"#);
        writeln!(modules, "mod {name} {{ include!({path}); }}")?;
        write!(list, "{name}::FAMILY, ")?;
    }
    let source = format!("{modules}const FAMILIES: &[Family] = &[{list}];\n");
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("families.rs"), source)?)
}
