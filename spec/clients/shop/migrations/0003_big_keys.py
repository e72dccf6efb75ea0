from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("shop", "0002_grow")]
    operations = [
        migrations.AlterField(
            model, "id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID"))
        for model in ("Product", "Customer", "Order", "Line")
    ]
