fn main() {
    // Our threads outlive a worker that loaded the library, so it must never be unloaded.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
