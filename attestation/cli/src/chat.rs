use std::{
    io::{self, IsTerminal, Write},
    sync::Arc,
};

use anchorite_client::{Call, Client, Events};
use anchorite_files::{note, one_line};
use anyhow::Result;
use serde_json::{Value, json};
use tokio::task;

use crate::{
    connect::{Target, Usage, adapters::Adapters},
    keys::follow_key_file,
    say,
};

#[derive(clap::Args)]
pub struct Chat {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    usage: Usage,
    #[command(flatten)]
    adapters: Adapters,
    /// Which of the tenant's models or adapters answers [default: the first adapter, or the first model that can]
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// The longest reply, in tokens
    #[arg(long, value_name = "N", default_value_t = 1024)]
    max_tokens: u32,
}

impl Chat {
    pub async fn run(self) -> Result<()> {
        let client = self.target.client(&self.usage)?;
        client.join_lease();
        self.adapters.add_to(&client, &[])?;
        let boot = client.verify().await?;
        self.adapters.check(&client).await?;
        follow_key_file(&client, self.target.key);
        let model = self
            .model
            .as_deref()
            .or(self.adapters.names().next())
            .unwrap_or(&boot.claims().model.name);
        let at_terminal = io::stdin().is_terminal();
        if at_terminal {
            note!("Verified {}, which serves {model}. Ctrl-D ends the chat.", self.target.url);
        }
        let mut messages = Vec::new();
        loop {
            if at_terminal {
                write!(io::stderr(), "> ")?;
            }
            let Some(line) =
                task::spawn_blocking(|| io::stdin().lines().next()).await?.transpose()?
            else {
                return Ok(());
            };
            if line.trim().is_empty() {
                continue;
            }
            messages.push(json!({"role": "user", "content": line}));
            let request =
                json!({"model": model, "messages": messages, "max_tokens": self.max_tokens});
            match print_answer(&client, request).await {
                Ok(answer) => messages.push(json!({"role": "assistant", "content": answer})),
                // The conversation so far is kept, so that the person can try again.
                Err(error) if at_terminal => {
                    note!("error: {}", one_line(&error));
                    messages.pop();
                }
                Err(error) => return Err(error),
            }
        }
    }
}

/// Prints the answer as it comes, and returns it.
pub async fn print_answer(client: &Arc<Client>, mut request: Value) -> Result<String> {
    request["stream"] = true.into();
    let mut events =
        Events::new(client.send(&Call::post("/v1/chat/completions", &request)).await?).await?;
    let mut answer = String::new();
    while let Some(chunk) = events.next().await? {
        let piece = chunk["choices"][0]["delta"]["content"].as_str().unwrap_or_default();
        // A model can be made to write escape sequences, which a terminal would obey.
        let printable = piece.replace(|c: char| c.is_control() && !"\n\t".contains(c), "");
        io::stdout().write_all(printable.as_bytes())?;
        io::stdout().flush()?;
        answer += piece;
    }
    say!();
    Ok(answer)
}
