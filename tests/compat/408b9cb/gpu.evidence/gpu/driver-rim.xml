<SoftwareIdentity xmlns="http://standards.iso.org/iso/19770/-2/2015/schema.xsd" xmlns:h="http://www.w3.org/2001/04/xmlenc#sha384">
<Meta colloquialVersion="0.0.1"></Meta>
<Payload>
<Resource active="False" alternatives="0" index="0" size="48"/>
<Resource active="False" alternatives="0" index="1" size="48"/>
<Resource active="False" alternatives="0" index="2" size="48"/>
<Resource active="False" alternatives="0" index="3" size="48"/>
<Resource active="False" alternatives="0" index="4" size="48"/>
<Resource active="False" alternatives="0" index="5" size="48"/>
<Resource active="False" alternatives="0" index="6" size="48"/>
<Resource active="True" alternatives="1" index="7" size="48" h:Hash0="f12be95011fa37de81bf76bee4e73a992f431a7c69b60d2495c7383ae0545569842a0c019d89c208ae48f843562b56ff"/>
<Resource active="False" alternatives="0" index="8" size="48"/>
<Resource active="False" alternatives="0" index="9" size="48"/>
<Resource active="False" alternatives="0" index="10" size="48"/>
<Resource active="False" alternatives="0" index="11" size="48"/>
<Resource active="False" alternatives="0" index="12" size="48"/>
<Resource active="False" alternatives="0" index="13" size="48"/>
<Resource active="False" alternatives="0" index="14" size="48"/>
<Resource active="False" alternatives="0" index="15" size="48"/>
<Resource active="False" alternatives="0" index="16" size="48"/>
<Resource active="False" alternatives="0" index="17" size="48"/>
<Resource active="False" alternatives="0" index="18" size="48"/>
<Resource active="False" alternatives="0" index="19" size="48"/>
<Resource active="False" alternatives="0" index="20" size="48"/>
<Resource active="True" alternatives="1" index="21" size="48" h:Hash0="c78fd97a24595c86954858d5c285f84029d89baa95b3afef33d221368a642cab3b700606c1df88bd898089d0a89d1dcb"/>
<Resource active="True" alternatives="1" index="22" size="48" h:Hash0="1ea83f4c262e304e597480bf286862ca97bd2ba9ae20a89cced17426159725c6895903494be385170c21ba748ecb6d47"/>
<Resource active="True" alternatives="1" index="23" size="48" h:Hash0="e9d93fbaf0a1b2a426fa5deb8ddfda2a79ea8bc59de5617c12614727fe75973a18ff5bcfa20c4b001af77d64771c31ba"/>
<Resource active="True" alternatives="1" index="24" size="48" h:Hash0="c66e5abc1f79c4eddaf51924179ea65267b78a57a7c4fb871519e66a688a518efea24bc4ebbea121bb609b249da4d0a6"/>
<Resource active="True" alternatives="1" index="25" size="48" h:Hash0="8a65d0e6b9d94717ec09adbffbc3521904d4e6e6cf39f938b0f2272dbc84f5e13dfa9bb8598107e4ed962462dd20a2b6"/>
<Resource active="True" alternatives="1" index="26" size="48" h:Hash0="190b25aec1eef84353aa16515acd469cb6edc20ed7ea401e4b801dfbfc049a1d77d5289c8e82b5e548f2b79aa8c8b15f"/>
<Resource active="True" alternatives="1" index="27" size="48" h:Hash0="7bfaeaa7989e5dc66038fe67f016c11b94ae1cf3b8505965c7cb86eecd8fe82d6789551e428b42b293c3a9fb519445d4"/>
<Resource active="True" alternatives="1" index="28" size="48" h:Hash0="c957bc2f68b7df675b64cbd1d26f62c5d924b3679bb06b2994cc4b43e0b4ab6fdae5d239679220fb04e5243ce78699b2"/>
<Resource active="True" alternatives="1" index="29" size="48" h:Hash0="b16ae799954fe41ef84101dc674b6255a120164fc05106627d6a748204fd341d663fd25adfb4761bf7a8f1d2b88b9c4a"/>
<Resource active="True" alternatives="1" index="30" size="48" h:Hash0="11f616f69f326faca64a9a863bb9f65863fe02f53aca19dce172ba2b67a3a4939071c12031c6d3b46c0c1ee7a76cb235"/>
<Resource active="True" alternatives="1" index="31" size="48" h:Hash0="6ee429a73772e150ecf0338e46d8dfce8e314cf7854514509059796b1cbb809c666dd640c986e0ddb3b95ca9fc77f109"/>
<Resource active="True" alternatives="1" index="32" size="48" h:Hash0="588016eb10045dd85834d67d187d6b97858f38c58c690320c4a64e0c2f92eebd9f1bd74de256e8268815905159449566"/>
<Resource active="True" alternatives="1" index="33" size="48" h:Hash0="1d0ec8c84ee9521e21f06774de232367b64de628474cb5b2e372b699a1f55ae335cc37193ef823e33324dfd9a70738a6"/>
<Resource active="True" alternatives="1" index="34" size="48" h:Hash0="036fab2ee4b04a087c8c58fcddbc1123c9fe5b55b2b73023ce3f1f7e638e759e9909b1f47101d368277737ba633e2e73"/>
<Resource active="True" alternatives="1" index="35" size="48" h:Hash0="a358579903a7c1e0078bd44dba580eb6ee3be5fc4f65252fd3830c5716261e91c8dfaa316921b9ea30768bc348c5b262"/>
<Resource active="True" alternatives="1" index="36" size="48" h:Hash0="b1583f4b2e1bf53fc31e9dfb8e8d945a62955da709f280a9066aa8f31ef688d65e0e9816a5f1f11363b3898820bd1576"/>
<Resource active="True" alternatives="1" index="37" size="48" h:Hash0="bba987e661a4158451c5e9870fe91f483064574a0d7485caef40f48d7846579859c7dddebd418cbc99ccaa1ebd3619ea"/>
<Resource active="True" alternatives="1" index="38" size="48" h:Hash0="4df37b7154baab2469ef09058fb1ce575ff10a0aa7de1d64106e5bb6df2f9939bd016a9e463a98537a42ff5af7349954"/>
<Resource active="True" alternatives="1" index="39" size="48" h:Hash0="c031e9cc0974ab3c647632df688bbb8f7ec578a083130bb389173f2edbe802bfbe3846436a213e21a38bde9d6789a236"/>
<Resource active="True" alternatives="1" index="40" size="48" h:Hash0="5b4a8e8224155c80e9c158211f6e47c972276a0df83cf53442a92b90cf75d2895f607fbbb5e7e7e27fb8511164a094e0"/>
<Resource active="False" alternatives="0" index="41" size="48"/>
<Resource active="False" alternatives="0" index="42" size="48"/>
<Resource active="False" alternatives="0" index="43" size="48"/>
<Resource active="False" alternatives="0" index="44" size="48"/>
<Resource active="False" alternatives="0" index="45" size="48"/>
<Resource active="False" alternatives="0" index="46" size="48"/>
<Resource active="False" alternatives="0" index="47" size="48"/>
<Resource active="False" alternatives="0" index="48" size="48"/>
<Resource active="False" alternatives="0" index="49" size="48"/>
<Resource active="False" alternatives="0" index="50" size="48"/>
<Resource active="False" alternatives="0" index="51" size="48"/>
<Resource active="False" alternatives="0" index="52" size="48"/>
<Resource active="False" alternatives="0" index="53" size="48"/>
<Resource active="False" alternatives="0" index="54" size="48"/>
<Resource active="False" alternatives="0" index="55" size="48"/>
<Resource active="False" alternatives="0" index="56" size="48"/>
<Resource active="False" alternatives="0" index="57" size="48"/>
<Resource active="False" alternatives="0" index="58" size="48"/>
<Resource active="False" alternatives="0" index="59" size="48"/>
<Resource active="False" alternatives="0" index="60" size="48"/>
<Resource active="False" alternatives="0" index="61" size="48"/>
<Resource active="False" alternatives="0" index="62" size="48"/>
<Resource active="False" alternatives="0" index="63" size="48"/>
</Payload>
<ds:Signature xmlns:ds="http://www.w3.org/2000/09/xmldsig#"><ds:SignedInfo><ds:CanonicalizationMethod Algorithm="http://www.w3.org/2006/12/xml-c14n11"></ds:CanonicalizationMethod><ds:SignatureMethod Algorithm="http://www.w3.org/2001/04/xmldsig-more#ecdsa-sha384"></ds:SignatureMethod><ds:Reference URI=""><ds:Transforms><ds:Transform Algorithm="http://www.w3.org/2000/09/xmldsig#enveloped-signature"></ds:Transform><ds:Transform Algorithm="http://www.w3.org/2006/12/xml-c14n11"></ds:Transform></ds:Transforms><ds:DigestMethod Algorithm="http://www.w3.org/2001/04/xmldsig-more#sha384"></ds:DigestMethod><ds:DigestValue>JdYgRgTZMGVVSv0FyN2+TOqj32Jv/1nFcxQDZXuLWbeHjSybzm3/R2xgbW/hNxgD</ds:DigestValue></ds:Reference></ds:SignedInfo><ds:SignatureValue>H6J65tGkRj8kvpSj716ukGcDrJjBWu86KaQD944QzbB1Gy68NFsKLRSegbHRRWBiFmvbDtK9rzr/ThIYM3mfNFbJFI6s2dmSzGrTmfzezG6bN8FX3oyTZZMHhXw791+W</ds:SignatureValue><ds:KeyInfo><ds:X509Data><ds:X509Certificate>MIIBbDCB8qADAgECAgEUMAoGCCqGSM49BAMDMB8xHTAbBgNVBAMMFFNpbXVsYXRlZCBSSU0gaXNzdWVyMCIYDzIwMjAwMTAxMDAwMDAwWhgPMjEwMDAxMDEwMDAwMDBaMB8xHTAbBgNVBAMMFFNpbXVsYXRlZCBSSU0gc2lnbmVyMHYwEAYHKoZIzj0CAQYFK4EEACIDYgAEYy4WLs+Hp+64rY7/p49au3wjynnnXqnxfHsnK5zqO7GTiIaYbPKQVrDo8uhzLGjJa6pGS1FVPXHuKkpfuEs8aSkRGxYNBelCsZNs6bQfKVMUdkFsXfelUkc/K3McEmD9MAoGCCqGSM49BAMDA2kAMGYCMQC3x8IADA1qPVah/16+sWfXmzbieXtXx0LeKVHrNEFT4sWUtfhWGZUhNWpvugIwaawCMQDKricwM/hwsBKQiPSw6yDt7zhEMRwnk962MuTs6lR6LTZ2XT0S/ywpJf22oKqvQfw=</ds:X509Certificate><ds:X509Certificate>MIIBejCCAQCgAwIBAgIBFTAKBggqhkjOPQQDAzAbMRkwFwYDVQQDDBBTaW11bGF0ZWQgUklNIENBMCIYDzIwMjAwMTAxMDAwMDAwWhgPMjEwMDAxMDEwMDAwMDBaMB8xHTAbBgNVBAMMFFNpbXVsYXRlZCBSSU0gaXNzdWVyMHYwEAYHKoZIzj0CAQYFK4EEACIDYgAEMWmT6pPOVsSVlAs8+7CHjIRpLe7h/aDF9WJx53IinlrwEsMcTeOXiylAb0iXX4x2Vjpb2b1ZLrr+AZcFODFBVpFN+mZ73tDyn2t630NR6Ftt+2g/XsDO3gEh04aCGbs6oxAwDjAMBgNVHRMEBTADAQH/MAoGCCqGSM49BAMDA2gAMGUCMQC+pUGtnIpKtyO4TzshgrWxbrwG3DjLoVy52KAJiseA7fady5djnunaGR8XWJFyFikCMD3Y6A1k7ijI2pYpBREeNxoWlQueJBdmSr/FYwgMGmmvVbxmDoknobjRiJKBM934aw==</ds:X509Certificate><ds:X509Certificate>MIIChzCCATugAwIBAgIBFjBBBgkqhkiG9w0BAQowNKAPMA0GCWCGSAFlAwQCAgUAoRwwGgYJKoZIhvcNAQEIMA0GCWCGSAFlAwQCAgUAogMCATAwIzEhMB8GA1UEAwwYQW5jaG9yaXRlIHNpbXVsYXRlZCByb290MCIYDzIwMjAwMTAxMDAwMDAwWhgPMjEwMDAxMDEwMDAwMDBaMBsxGTAXBgNVBAMMEFNpbXVsYXRlZCBSSU0gQ0EwdjAQBgcqhkjOPQIBBgUrgQQAIgNiAAShIXDqzpbp2FX7Xps+QB4aPsNx+dW0F2Xqpb8paw4OU35nK5qS7dQ/0V1Wyb+8OiSc4TPuZ0orn7T0GaCEaCac6gIa+JvsEK0yZFVrYp/gj0BGkgUS1PlsQ6lGeRvZyZqjEDAOMAwGA1UdEwQFMAMBAf8wQQYJKoZIhvcNAQEKMDSgDzANBglghkgBZQMEAgIFAKEcMBoGCSqGSIb3DQEBCDANBglghkgBZQMEAgIFAKIDAgEwA4IBAQBtF7zwF99doqssW3QlFb8njXgfTlwFrXZY3unli3tMj/3Az6zVYZ0Pgy+ECYqeiBs5+TM27paaVyD/YeXK/uG6kHt8+4fFc529BRmO/jWYoqXXrZot2NQ6/QWJfmqaBub8SuvdIC8nwEOJ4Uf5Es1ZEwSKke2yH089oidlvWQ6+nNF3dPfRJhqkI0CSLcLX/yCgq6X2vwCqlMm/PbdG5Go43S+/wbGmVa0iK3WlunTQoQzDjucopLJhOW6lc3+BI0B7Q+SyMMXeCkrooETAtbsvQocZeT5BZVZvQnKp0rLItFb3I4durLcO7H0U9DQjaSfOF35R3XfxHk2uWdu/AoY</ds:X509Certificate><ds:X509Certificate>MIIDPTCCAfGgAwIBAgIBATBBBgkqhkiG9w0BAQowNKAPMA0GCWCGSAFlAwQCAgUAoRwwGgYJKoZIhvcNAQEIMA0GCWCGSAFlAwQCAgUAogMCATAwIzEhMB8GA1UEAwwYQW5jaG9yaXRlIHNpbXVsYXRlZCByb290MCIYDzIwMjAwMTAxMDAwMDAwWhgPMjEwMDAxMDEwMDAwMDBaMCMxITAfBgNVBAMMGEFuY2hvcml0ZSBzaW11bGF0ZWQgcm9vdDCCASIwDQYJKoZIhvcNAQEBBQADggEPADCCAQoCggEBALmtVLJKIebQ0fXR9CtSMLQ/K54KfTKx8fpozkc9ejyQ+y48zCg+ZoPYDq0/cP762FuSsUmNmP0IO5tCZ1sMCwSfWpPH1ee8oxb5IDwQ0Qpokv/fjw26JOdE6vo2MUT8Ibt4ZG5K3uAwWuJo9xZlopRu2oNpmis8S2BV8UjGiq5j/X1m2qQovi0SfI8EiEaS4HRvA3Yx4Duw7l0J98Xd8dCbW3S6LmgxZPO10qoFERNretwZ0v23Y5buR7SVDPZy+oNCErKor3PrwU1YCjCaDJrYghCGRrOdRNHsmQbkSwyiVKINXJ6ic40/tEnp6B2bGRhQG8+S7x9l71ziscBPXKMCAwEAAaMQMA4wDAYDVR0TBAUwAwEB/zBBBgkqhkiG9w0BAQowNKAPMA0GCWCGSAFlAwQCAgUAoRwwGgYJKoZIhvcNAQEIMA0GCWCGSAFlAwQCAgUAogMCATADggEBAKLF1IiR7CXExickHV5rESi8szVwnIHgsoGSBQIKRdcNEicrb3R2+XNdeTcOrCL1kHVcVGAsZXF24j6q6/pBbEIG6e7rrg9I40YOO8VwiMCUoZu1TjLEmBPf9yFbiirXrzRAQCODW+3Ayun6ZoO2g5OCBmsKpF4QsOy+Ug/TAPY2WT76FUMULErL9YWz5ics8JFlFfu7BqnbTDyiR+AxP8YYnkmj2/hfiYJ2IErV/HpZ4kJEbUx01roxQw7Q7ELsvP9aYKCuG1VxySBjtjy77iOEXh8I6KfKqaWVkvu4NwcR0iN/IV1tT4Um78XquJd0RnChzpjlyabaeC8aisqXznk=</ds:X509Certificate></ds:X509Data></ds:KeyInfo></ds:Signature></SoftwareIdentity>