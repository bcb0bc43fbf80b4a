//! Inclusive XML canonicalisation without comments, for documents with no DTD and no `xml:base`.

use std::collections::BTreeMap;

use roxmltree::{Attribute, NS_XML_URI, Node};

/// The canonical form of `apex` and all below it but `omitted`. The caller bounds the depth.
pub(super) fn canonical(apex: Node, omitted: Option<Node>) -> String {
    let mut out = String::new();
    element(&mut out, apex, None, omitted);
    out
}

/// `parent` is the nearest ancestor that is part of the output.
fn element(out: &mut String, node: Node, parent: Option<Node>, omitted: Option<Node>) {
    let source = node.document().input_text();
    // The parser resolves prefixes, and the canonical form keeps them as they were written.
    let name = qualified_name(source, node.range().start + 1);
    out.extend(["<", name]);

    let inherited = parent.map(namespaces).unwrap_or_default();
    for (prefix, uri) in namespaces(node) {
        if inherited.get(prefix).copied().unwrap_or_default() != uri {
            attribute(
                out,
                &format!("xmlns{}{prefix}", if prefix.is_empty() { "" } else { ":" }),
                uri,
            );
        }
    }
    let mut attributes: Vec<Attribute> = node.attributes().collect();
    if parent.is_none() {
        for name in
            ["lang", "space"].into_iter().filter(|&it| !node.has_attribute((NS_XML_URI, it)))
        {
            attributes
                .extend(node.ancestors().find_map(|it| it.attribute_node((NS_XML_URI, name))));
        }
    }
    attributes.sort_by_key(|it| (it.namespace(), it.name()));
    for it in attributes {
        attribute(out, qualified_name(source, it.range().start), it.value());
    }
    out.push('>');

    for child in node.children().filter(|&child| Some(child) != omitted) {
        if child.is_element() {
            element(out, child, Some(node), omitted);
        } else if child.is_text() {
            escape(out, child.text().unwrap_or_default(), &['&', '<', '>', '\r']);
        }
    }
    out.extend(["</", name, ">"]);
}

fn qualified_name(source: &str, start: usize) -> &str {
    let rest = source.get(start..).unwrap_or_default();
    rest.split([' ', '\t', '\r', '\n', '/', '>', '=']).next().unwrap_or_default()
}

/// The namespaces in scope, by prefix. The default one has the empty prefix.
fn namespaces<'a>(node: Node<'a, '_>) -> BTreeMap<&'a str, &'a str> {
    node.namespaces().map(|it| (it.name().unwrap_or_default(), it.uri())).collect()
}

fn attribute(out: &mut String, name: &str, value: &str) {
    out.extend([" ", name, "=\""]);
    escape(out, value, &['&', '<', '"', '\t', '\n', '\r']);
    out.push('"');
}

fn escape(out: &mut String, text: &str, special: &[char]) {
    for character in text.chars() {
        match character {
            _ if !special.contains(&character) => out.push(character),
            '&' => out.push_str("&amp;"),
            '<' => out.push_str("&lt;"),
            '>' => out.push_str("&gt;"),
            '"' => out.push_str("&quot;"),
            _ => out.push_str(&format!("&#x{:X};", u32::from(character))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn whole(xml: &str) -> String {
        canonical(roxmltree::Document::parse(xml).unwrap().root_element(), None)
    }

    #[test]
    fn declarations_and_attributes_are_sorted_and_never_repeated() {
        assert_eq!(
            whole(
                "<?xml version='1.0'?><r z='1' b:k='2' a:k = '3' xmlns:b='u:a' xmlns:a='u:b' xmlns='u:d'>\n\
                 <a:e xmlns:a='u:b' /><!-- gone --><e xmlns=''><e xmlns=''/></e></r>"
            ),
            "<r xmlns=\"u:d\" xmlns:a=\"u:b\" xmlns:b=\"u:a\" z=\"1\" b:k=\"2\" a:k=\"3\">\n\
             <a:e></a:e><e xmlns=\"\"><e></e></e></r>"
        );
    }

    #[test]
    fn text_and_attribute_values_are_escaped_differently() {
        assert_eq!(
            whole("<r a='\"&gt;&lt;&#9;&#10;&amp;\n'>\"&gt;&#13;\r\n<![CDATA[<&]]></r>"),
            "<r a=\"&quot;>&lt;&#x9;&#xA;&amp; \">\"&gt;&#xD;\n&lt;&amp;</r>"
        );
    }

    #[test]
    fn a_subtree_carries_what_it_inherits() {
        let xml = "<r xmlns='u:d' xmlns:p='u:p' xml:lang='en' a='1'><p:e><f/></p:e></r>";
        let document = roxmltree::Document::parse(xml).unwrap();
        let inner = document.root_element().first_child().unwrap();
        assert_eq!(
            canonical(inner, inner.first_child()),
            "<p:e xmlns=\"u:d\" xmlns:p=\"u:p\" xml:lang=\"en\"></p:e>"
        );
    }
}
