//! Fetches the KV key from a command, such as a KMS's own.

use std::{
    io::Read,
    process::{Command, Stdio},
};

use anchorite_protocol::{Hex, KvKey};
use anyhow::{Context, Result, ensure};
use data_encoding::BASE64;
use zeroize::Zeroizing;

const MAX_OUTPUT_BYTES: usize = 256;

/// Its standard error is the user's, so that it can ask them to sign in.
pub fn run(command: &str) -> Result<KvKey> {
    let mut shell = Command::new("sh");
    let child = shell.args(["-c", command]).stdin(Stdio::null()).stdout(Stdio::piped()).spawn();
    let mut child = child.context("cannot run the KV key's command")?;
    let mut output = Zeroizing::new(Vec::with_capacity(MAX_OUTPUT_BYTES));
    let pipe = child.stdout.take().expect("it was piped");
    let read = pipe.take(MAX_OUTPUT_BYTES as u64).read_to_end(&mut output);
    let status = child.wait()?;
    ensure!(
        status.success() || read? == MAX_OUTPUT_BYTES,
        "the KV key's command failed ({status})"
    );
    let text = output.trim_ascii();
    let hex = || Some(str::from_utf8(text).ok()?.parse::<Hex<32>>().ok()?.0);
    let key = hex().or_else(|| BASE64.decode(text).ok()?.try_into().ok());
    key.map(KvKey::new)
        .context("the KV key's command must print 32 bytes, in hexadecimal or base64")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn either_encoding_gives_the_key_and_no_error_shows_the_output() {
        for text in [Hex([0xfb; 32]).to_string(), BASE64.encode(&[0xfb; 32])] {
            assert_eq!(run(&format!("printf '{text}\\r\\n'")).unwrap().expose(), &[0xfb; 32]);
        }
        for (command, cause) in [
            ("echo s3cr3t", "32 bytes"),
            ("yes s3cr3t", "32 bytes"),
            ("echo s3cr3t; exit 3", "status: 3"),
        ] {
            let error = format!("{:#}", run(command).err().unwrap());
            assert!(error.contains(cause) && !error.contains("s3cr3t"), "{error}");
        }
    }
}
