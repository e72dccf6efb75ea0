from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("shop", "0001_initial")]
    operations = [
        migrations.AddField("Order", "status", models.CharField(max_length=10, default="open")),
        migrations.AddField("Customer", "details", models.JSONField(default=dict)),
        migrations.RenameField("Customer", "nickname", "name"),
        migrations.AlterField("Customer", "name", models.CharField(max_length=40, default="", db_index=True)),
        migrations.AlterField("Customer", "email", models.CharField(max_length=120, unique=True)),
        migrations.AlterUniqueTogether("Line", {("order", "product")}),
    ]
