//! Changes the tenants of a config file, and keeps the rest of it, comments included.

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use anchorite_files as files;
use anchorite_protocol::{Isolation, PublicKey};
use anchorite_text::TextError;
use anyhow::{Context, Result, anyhow, bail, ensure};
use toml_edit::{ArrayOfTables, DocumentMut, Item, Table, TableLike, Value, value};

use super::{Config, TenantConfig};

/// Holds a lock, so that two commands at once cannot lose each other's change.
pub struct Editor {
    path: PathBuf,
    original: String,
    document: DocumentMut,
    pub config: Config,
    _lock: File,
}

impl Editor {
    pub fn open(path: &Path) -> Result<Self> {
        // The file itself is replaced by each change, so the lock is on its folder.
        let lock = path
            .canonicalize()
            .and_then(|path| File::open(files::folder_of(&path)))
            .and_then(|folder| folder.lock().map(|()| folder))
            .with_context(|| format!("cannot read {}", path.display()))?;
        let config = Config::load(path)?;
        let original = std::fs::read_to_string(path)?;
        let document = files::parse(path, |bytes| {
            let text = String::from_utf8_lossy(anchorite_text::without_bom(bytes));
            text.parse().map_err(|error: toml_edit::TomlError| TextError::new(error.message()))
        })?;
        Ok(Self { path: path.into(), original, document, config, _lock: lock })
    }

    /// By its name or its id.
    pub fn find(&self, name: &str) -> Result<(usize, &TenantConfig)> {
        let (name, tenants) = (name.trim(), self.config.tenants.iter().enumerate());
        let by_name = tenants.clone().find(|(_, tenant)| tenant.name == name);
        by_name
            .or_else(|| tenants.clone().find(|(_, tenant)| name.parse() == Ok(tenant.id())))
            .with_context(|| format!("{} has no tenant `{name}`", self.path.display()))
    }

    fn tenants(&mut self) -> &mut ArrayOfTables {
        let item = &mut self.document["tenant"];
        // They may be absent, or written inline.
        *item = std::mem::take(item).into_array_of_tables().unwrap_or_default().into();
        item.as_array_of_tables_mut().expect("just set")
    }

    /// Returns its index.
    pub fn add(&mut self, name: &str, key: PublicKey) -> Result<usize> {
        for tenant in &self.config.tenants {
            ensure!(tenant.name != name.trim(), "there is already a tenant `{}`", tenant.name);
            ensure!(tenant.public_key != key, "tenant `{}` already has this key", tenant.name);
        }
        let mut table = Table::new();
        table["name"] = value(name.trim());
        table["public_key"] = value(key.to_string());
        self.tenants().push(table);
        Ok(self.config.tenants.len())
    }

    pub fn remove(&mut self, index: usize) {
        // A comment above the header may be about more than this tenant.
        let comments = self.tenants().get(index).and_then(|table| table.decor().prefix()?.as_str());
        let comments = comments.filter(|text| text.contains('#')).unwrap_or_default().to_owned();
        self.tenants().remove(index);
        if let Some(next) = self.tenants().get_mut(index) {
            let own = next.decor().prefix().and_then(|text| text.as_str()).unwrap_or("\n");
            let both = comments + own;
            next.decor_mut().set_prefix(both);
        } else {
            let both = comments + self.document.trailing().as_str().unwrap_or_default();
            self.document.set_trailing(both);
        }
    }

    /// `None` takes the key away, so that its default applies.
    pub fn set(&mut self, index: usize, key: &str, new: Option<Value>) {
        let tenant = self.tenants().get_mut(index).expect("found before");
        let comments = assign(tenant, key, new);
        keep_above(tenant, &comments);
    }

    pub fn set_quota(&mut self, index: usize, key: &str, new: Option<&str>) -> Result<()> {
        let tenant = self.tenants().get_mut(index).expect("found before");
        let mut dotted = Table::new();
        dotted.set_dotted(true);
        let quota = tenant.entry("quota").or_insert(dotted.into());
        let new = new.map(|text| text.parse::<i64>().map_or(text.into(), Value::from));
        // Even a key that is taken away must be a known one.
        let probe = format!("{} = {}", toml_edit::Key::new(key), new.clone().unwrap_or(1.into()));
        let quotas = anchorite_text::from_toml::<super::Quotas>(probe.as_bytes())
            .map_err(|error| anyhow!("quota `{key}`: {}", error.message))?;
        ensure!(
            new.is_none() || !quotas.too_small(),
            "quota `{key}`: expected at least {}KiB; write a size with its unit, such as 1GiB",
            super::MIN_MEMORY >> 10
        );
        let comments = assign(quota.as_table_like_mut().expect("the config was read"), key, new);
        keep_above(tenant, &comments);
        Ok(())
    }

    /// Replaces the file in one step, if the appliance could start with the result.
    pub fn save(&self) -> Result<()> {
        let mut text = self.document.to_string();
        if self.original.contains("\r\n") {
            text = text.replace("\r\n", "\n").replace('\n', "\r\n");
        }
        let config =
            Config::from_file(text.as_bytes()).map_err(|error| anyhow!("{}", error.message))?;
        let roster = config.roster();
        if roster.len() > 1 && roster.iter().any(|it| it.terms.isolation == Isolation::Dedicated) {
            bail!("a dedicated tenant must be the only one");
        }
        files::rewrite(&self.path, &text)
    }

    pub fn undo(&self) -> Result<()> {
        files::rewrite(&self.path, &self.original)
    }
}

/// Returns the comments of a key that it takes away.
fn assign(table: &mut dyn TableLike, key: &str, new: Option<Value>) -> String {
    let old = table.get(key).and_then(Item::as_value).map(|old| old.decor().clone());
    if let Some(mut new) = new {
        *new.decor_mut() = old.unwrap_or_default();
        *table.entry(key).or_insert(Item::None) = new.into();
        return String::new();
    }
    let above = table.key(key).and_then(|key| key.leaf_decor().prefix().cloned());
    let beside = old.and_then(|old| old.suffix().cloned());
    table.remove(key);
    let texts = [&above, &beside].into_iter().filter_map(|text| text.as_ref()?.as_str());
    let comments = texts.flat_map(str::lines).map(str::trim).filter(|line| !line.is_empty());
    comments.map(|line| format!("{line}\n")).collect()
}

fn keep_above(tenant: &mut Table, comments: &str) {
    let above = tenant.decor().prefix().and_then(|text| text.as_str()).unwrap_or("\n");
    let both = format!("{above}{comments}");
    tenant.decor_mut().set_prefix(both);
}

#[cfg(test)]
mod tests {
    use std::fs;

    use anchorite_protocol::Hex;

    use super::*;

    const START: &str = "# ours\nplatform = 'simulated' # for now\nmodel = 'm'\n";

    fn edited(text: &str, change: impl FnOnce(&mut Editor) -> Result<()>) -> Result<String> {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("config.toml");
        fs::write(&path, text)?;
        let mut editor = Editor::open(&path)?;
        change(&mut editor)?;
        editor.save()?;
        Ok(fs::read_to_string(path)?)
    }

    fn add_bob(editor: &mut Editor) -> Result<()> {
        let bob = editor.add("bob", PublicKey(Hex([2; 32])))?;
        editor.set_quota(bob, "kv_memory", Some("2GiB"))
    }

    #[test]
    fn each_way_to_write_tenants_can_be_changed_and_the_rest_stays() {
        let key = "01".repeat(32);
        for ann in [
            format!("[[tenant]]\nname = 'ann'\npublic_key = '{key}'\n"),
            format!("[[tenant]]\nname = 'ann'\npublic_key = '{key}'\n[tenant.quota]\nweight = 9\n"),
            format!("[[tenant]]\nname = 'ann'\npublic_key = '{key}'\n[timers]\nhang = '5s'"),
            format!(
                "tenant = [{{ name = 'ann', public_key = '{key}', quota = {{ weight = 9 }} }}]"
            ),
        ] {
            for newline in ["\n", "\r\n"] {
                let text = edited(&format!("{START}{ann}").replace('\n', newline), |editor| {
                    editor.set_quota(0, "weight", Some("3"))?;
                    editor.set(0, "wipe_delay", Some("5s".into()));
                    add_bob(editor)
                });
                let text = text.unwrap();
                assert!(text.starts_with(&START.replace('\n', newline)), "{text}");
                let [ann, bob] = Config::from_file(text.as_bytes()).unwrap().roster()[..] else {
                    panic!("{text}")
                };
                assert_eq!((ann.quota.weight, ann.terms.wipe_delay_ms), (3, 5000));
                assert_eq!((bob.quota.weight, bob.quota.kv_bytes), (1, 2 << 30));
            }
        }
    }

    #[test]
    fn removing_a_tenant_undoes_adding_it_and_keeps_comments() {
        let remove = |editor: &mut Editor| {
            editor.remove(0);
            Ok(())
        };
        let added = edited(START, add_bob).unwrap();
        assert_eq!(edited(&added, remove).unwrap(), START);
        let commented = added.replace("[[tenant]]", "# customers\n[[tenant]]");
        assert!(edited(&commented, remove).unwrap().contains("# customers"));
    }

    #[test]
    fn a_key_that_is_taken_away_leaves_its_comments() {
        let added = edited(START, add_bob).unwrap();
        let text =
            format!("{added}# one\nsuspended = true # two\n# three\nquota.weight = 2 # four\n");
        let text = edited(&text, |editor| {
            editor.set(0, "suspended", None);
            editor.set_quota(0, "weight", None)
        });
        assert_eq!(text.unwrap(), added.replace("[[", "# one\n# two\n# three\n# four\n[["));
    }

    #[test]
    fn a_mistake_is_named() {
        let added = edited(START, add_bob).unwrap();
        let error =
            |key, new| edited(&added, |it| it.set_quota(0, key, new)).unwrap_err().to_string();
        assert!(error("wieght", None).contains("the nearest is `weight`"));
        assert_eq!(error("weight", Some("0")), "quota `weight`: expected a weight from 1 to 100");
        for key in ["kv_memory", "engine_memory"] {
            for size in ["0", "1", "512", "63KiB"] {
                assert!(error(key, Some(size)).contains("at least 64KiB"), "{key}={size}");
            }
            for size in [Some("64KiB"), None] {
                edited(&added, |it| it.set_quota(0, key, size)).unwrap();
            }
        }
        assert!(
            edited(&added, add_bob).unwrap_err().to_string().contains("already a tenant `bob`")
        );
    }
}
