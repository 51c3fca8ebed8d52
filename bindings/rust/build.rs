//! Finds libbitfold: in $BITFOLD_LIB_DIR, or else through pkg-config.
use std::{env, path::Path, process::Command};

fn from_pkg_config() -> Option<String> {
    let output = Command::new("pkg-config").args(["--variable=libdir", "bitfold"]).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().replace("\\ ", " "))
}

fn main() {
    println!("cargo::rerun-if-env-changed=BITFOLD_LIB_DIR");
    println!("cargo::rerun-if-env-changed=PKG_CONFIG_PATH");
    let folder = env::var("BITFOLD_LIB_DIR")
        .ok()
        .or_else(from_pkg_config)
        .filter(|folder| Path::new(folder).is_absolute() && Path::new(folder).is_dir())
        .expect("libbitfold was not found: set BITFOLD_LIB_DIR to the absolute path of the folder that holds it");
    println!("cargo::rustc-link-search=native={folder}");
    println!("cargo::rustc-link-lib=dylib=bitfold");
    // This reaches only the crate's own tests. A program's build script can do the same with $DEP_BITFOLD_LIB_DIR.
    println!("cargo::rustc-link-arg=-Wl,-rpath,{folder}");
    println!("cargo::metadata=lib_dir={folder}");
}
